#include "engine/tools/tally.h"

#include <algorithm>
#include <utility>

#include "engine/tape.h"

namespace dlm {

void Tally::run(Device& device, const char* name, const void* op, const std::function<void()>& call) {
  const OpDescription description = describe(device, name, op);
  const auto first = std::ssize(counts.entries);
  running_.push_back({name, {Work::kRows, description.flops, description.bytes(), description.arithmetic}});
  call();
  const Running& own = running_.back();
  if (own.launches > 0)
    counts.entries.push_back({running_.front().name, own.stated.value_or(own.described), own.launches});
  running_.pop_back();

  const bool multiplies = std::any_of(counts.entries.begin() + first, counts.entries.end(),
                                      [](const Entry& entry) { return entry.work.kind != Work::kRows; });
  if (multiplies && running_.empty() && !Tape::is_paused()) counts.model_flops += description.flops;
}

void Tally::note_scratch(int64_t bytes) {
  if (!running_.empty()) running_.back().described.bytes += 2.0 * bytes;
}

void Tally::note_memset(const View& view) {
  counts.entries.push_back({.op = "zero", .work = {.bytes = 1.0 * view.bytes()}, .memsets = 1});
}

void Tally::note_launch() {
  expect(!running_.empty(), "a kernel was launched outside any op");
  ++running_.back().launches;
}

void Tally::note_library_call(const Work& work) {
  counts.entries.push_back({running_.front().name, work, 1});
}

Work Tally::described() const { return running_.back().described; }

void Tally::state(const Work& work) {
  std::optional<Work>& stated = running_.back().stated;
  const Work before = stated.value_or(Work());
  stated = {work.kind, before.flops + work.flops, before.bytes + work.bytes, work.arithmetic,
            before.instructions + work.instructions};
}

std::function<void()> Tally::record(const std::function<void()>& work) {
  Counts before = std::exchange(counts, {});
  work();
  Counts recorded = std::exchange(counts, std::move(before));
  expect(recorded.uploads == 0, "an upload cannot be recorded for replay");
  for (Entry& entry : recorded.entries) entry.replayed = true;
  return [this, recorded] {
    counts.entries.insert(counts.entries.end(), recorded.entries.begin(), recorded.entries.end());
    counts.model_flops += recorded.model_flops;
    ++counts.replays;
  };
}

}  // namespace dlm
