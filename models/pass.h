#pragma once

#include <vector>

#include "engine/tensor.h"

namespace dlm {

struct KvCache;

// What each layer makes of some conditions, such as the noise times. A sampler computes them once.
using Modulations = std::vector<Tensor>;

// How one forward pass runs.
struct Pass {
  bool dropout = false;
  uint64_t seed = 0;
  int64_t step = 0;
  const KvCache* cache = nullptr;
  const Modulations* modulations = nullptr;  // a sampler's, in place of the pass's conditions
};

}  // namespace dlm
