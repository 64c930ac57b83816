#include "engine/memory/replays.h"

#include "engine/tools/companion.h"
#include "engine/tools/finite_watch.h"

namespace dlm {

void Replays::run(std::vector<int64_t> key, const std::function<void()>& work) {
  constexpr size_t kMostKeys = 256;
  const bool ops_are_watched =
      device_.profiler != nullptr || CpuCompanion::of(device_) != nullptr || FiniteWatch::active() != nullptr;
  if (ops_are_watched) return work();

  key.push_back(std::ssize(key));
  const std::vector<int64_t> free_ranges = device_.arena().free_ranges();
  key.insert(key.end(), free_ranges.begin(), free_ranges.end());
  if (seen_.size() == kMostKeys && !seen_.contains(key)) seen_.clear();
  const auto [entry, is_new] = seen_.try_emplace(std::move(key));
  std::function<void()>& replay = entry->second;
  if (!is_new && !replay) replay = device_.record(work);
  replay ? replay() : work();
}

}  // namespace dlm
