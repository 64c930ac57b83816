#pragma once

#include <functional>
#include <map>
#include <vector>

#include "engine/device.h"

namespace dlm {

// Work that comes back with the same shapes, which a device may then queue as one recording: a CUDA graph.
//
// The first time the work runs as usual, so that the arena grows and the libraries load their kernels. The
// second time it is recorded, and from then on its host code is skipped. A recording holds the addresses of
// the tensors that the work takes and drops, so it is used only while the same parts of the arena are free.
class Replays {
 public:
  explicit Replays(Device& device) : device_(device) {}

  // `key` holds whatever the host code depends on that may change while this object lives. `work` copies
  // nothing to or from the host, and leaves its results in tensors that were there before it.
  void run(std::vector<int64_t> key, const std::function<void()>& work);

 private:
  Device& device_;
  std::map<std::vector<int64_t>, std::function<void()>> seen_;  // with no recording if seen once
};

}  // namespace dlm
