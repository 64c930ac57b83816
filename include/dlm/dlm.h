#pragma once

// The one header of libdlm. Later releases keep what docs/library.md lists. Any other name that these
// includes bring in is a detail, and may change.

#if __cplusplus < 202002L
#error "dlm needs C++20: compile with -std=c++20"
#endif

#include <cmath>

#include "data/io/weights.h"
#include "engine/cpu/cpu.h"
#include "engine/kernel_table.h"
#include "engine/memory/parameters.h"
#include "engine/tape.h"
#include "ops/adamw/optimizer.h"
#include "ops/attention/attention.h"
#include "ops/check/gradients.h"
#include "ops/copy/copy.h"
#include "ops/embedding/embedding.h"
#include "ops/head/head.h"
#include "ops/loss/loss.h"
#include "ops/matmul/linear.h"
#include "ops/multiply/multiply.h"
#include "ops/norm/norm.h"
#include "ops/residual_norm/residual_norm.h"
#include "ops/rope/rope.h"
#include "ops/swiglu/swiglu.h"

namespace dlm {

// Element by element, for two tensors of one shape. The result has a's type.
inline Tensor operator+(const Tensor& a, const Tensor& b) { return sum_of(a, b); }
inline Tensor operator*(const Tensor& a, const Tensor& b) { return product_of(a, b); }

// A batch is its sequences' rows, one after another. These are the sequences of a mask in which each attends
// to itself alone, and each row's position in its sequence.
inline std::vector<Sequence> sequences_of(const std::vector<int32_t>& lengths) {
  std::vector<Sequence> sequences;
  int32_t first = 0;
  for (const int32_t length : lengths) {
    sequences.push_back({first, length, first, length, length});
    first += length;
  }
  return sequences;
}

inline Tensor positions_of(Device& device, const std::vector<int32_t>& lengths) {
  std::vector<int32_t> positions;
  for (const int32_t length : lengths) {
    for (int32_t position = 0; position < length; ++position) positions.push_back(position);
  }
  return upload(device, positions);
}

// Which elements go depends on the seed alone, so give each use in each step its own.
inline Tensor dropout(const Tensor& x, float rate, uint64_t seed) {
  std::vector<int32_t> ids;
  for (int32_t row = 0; row < x.rows(); ++row) ids.insert(ids.end(), {0, row});
  return dropout(x, rate, random_stream(seed, Purpose::kDropout), upload(x.device(), ids, 2));
}

}  // namespace dlm
