#pragma once

#include "engine/replays.h"
#include "models/batch.h"

namespace dlm {

// A sampler's forward passes. Each is one upload, the device's work, and one read. The work is replayed when
// its shapes have come before, since queuing it takes a GPU's host far longer than the GPU takes to do it.
class Calls {
 public:
  explicit Calls(Device& device) : inputs(device), results(device), replays_(device) {}

  // Empties the parcels for the next call.
  void begin();
  // `work` may depend on the batch and on the parcels' tensors, and on nothing else that changes.
  void run(const Batch& batch, const std::function<void()>& work);

  Parcel inputs, results;

 private:
  Replays replays_;
};

}  // namespace dlm
