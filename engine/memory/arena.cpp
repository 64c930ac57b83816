#include "engine/memory/arena.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "engine/tools/companion.h"
#include "engine/tools/profiler.h"

namespace dlm {
namespace {

constexpr int64_t kSmallestChunk = int64_t{4} << 20;
// A shape-only arena is one range of addresses that are never touched.
constexpr uintptr_t kImaginaryBase = uintptr_t{1} << 20;
constexpr int64_t kImaginarySize = int64_t{1} << 60;

int64_t block_size(int64_t bytes) { return round_up(std::max<int64_t>(bytes, 1), Arena::kAlignment); }

}  // namespace

bool Arena::separates_tensors() const {
  static const char* const asked = std::getenv("DLM_SEPARATE_TENSORS");
  return asked != nullptr && std::string_view(asked) == "1" && !device_.shape_only();
}

void Arena::reserve(int64_t bytes) {
  if (device_.shape_only()) {
    if (chunks_.empty())
      chunks_.push_back({nullptr, kImaginaryBase, kImaginarySize, 0, {{0, kImaginarySize}}});
    return;
  }
  if (!separates_tensors()) add_chunk(block_size(bytes));
}

void Arena::add_chunk(int64_t bytes) {
  const int64_t size = block_size(bytes);
  const std::shared_ptr<void> memory = device_.allocate(bytes);
  device_.mark_block(memory.get(), bytes, false);
  chunks_.push_back({memory, reinterpret_cast<uintptr_t>(memory.get()), size, 0, {{0, size}}});
}

void* Arena::take(int64_t bytes) {
  const int64_t size = block_size(bytes + device_.guard_bytes());
  if (separates_tensors()) add_chunk(std::max<int64_t>(bytes + device_.guard_bytes(), 1));
  for (Chunk& chunk : chunks_) {
    const auto gap = std::find_if(chunk.gaps.begin(), chunk.gaps.end(),
                                  [size](const auto& candidate) { return candidate.second >= size; });
    if (gap == chunk.gaps.end()) continue;
    const auto [offset, room] = *gap;
    chunk.gaps.erase(gap);
    if (room > size) chunk.gaps.emplace(offset + size, room - size);
    chunk.reached = std::max(chunk.reached, offset + size);
    in_use_ += size;
    void* block = reinterpret_cast<void*>(chunk.base + offset);  // NOLINT(performance-no-int-to-ptr)
    if (!device_.shape_only()) {
      device_.mark_block(block, bytes, true);
      if (CpuCompanion::of(device_) != nullptr) CpuCompanion::poison(device_, block, bytes);
    }
    if (device_.profiler != nullptr) device_.profiler->note_block(block, size);
    return block;
  }
  if (device_.shape_only() && !chunks_.empty()) throw InputError("these sizes need more than 2^60 bytes");
  reserve(std::max({size, kSmallestChunk, peak() / 8}));
  return take(bytes);
}

void Arena::give_back(void* block, int64_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(block);
  const auto place = std::find_if(chunks_.begin(), chunks_.end(), [address](const Chunk& candidate) {
    return address >= candidate.base && address < candidate.base + candidate.size;
  });
  const int64_t size = block_size(bytes + device_.guard_bytes());
  if (!device_.shape_only()) device_.mark_block(block, size, false);
  if (device_.profiler != nullptr) device_.profiler->memory.give_back(block);
  in_use_ -= size;
  if (separates_tensors()) {
    chunks_.erase(place);
    return;
  }

  Chunk& chunk = *place;
  const auto join_with_next = [&chunk](auto gap) {
    const auto next = std::next(gap);
    if (next == chunk.gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    chunk.gaps.erase(next);
  };
  const auto gap = chunk.gaps.emplace(static_cast<int64_t>(address - chunk.base), size).first;
  join_with_next(gap);
  if (gap != chunk.gaps.begin()) join_with_next(std::prev(gap));
}

std::vector<int64_t> Arena::free_ranges() const {
  std::vector<int64_t> ranges;
  for (const Chunk& chunk : chunks_) {
    for (const auto& [offset, size] : chunk.gaps)
      ranges.insert(ranges.end(), {static_cast<int64_t>(chunk.base) + offset, size});
  }
  return ranges;
}

int64_t Arena::peak() const {
  int64_t total = 0;
  for (const Chunk& chunk : chunks_) total += chunk.reached;
  return total;
}

}  // namespace dlm
