#pragma once

#include "engine/cuda/kernel.cuh"
#include "ops/residual_norm/residual_norm.h"

namespace dlm {

// The mask of eight columns. One Philox block is eight 16-bit draws: just what they need.
class ColumnMask {
 public:
  __device__ __forceinline__ ColumnMask(const DropoutMask& mask, int64_t row, int64_t col)
      : threshold_(mask.threshold), scale_(mask.scale) {
    if (threshold_ > 0)
      draws_ = mask.stream.block(mask.ids.integer(row, 0), mask.ids.integer(row, 1), col / 8);
  }

  __device__ __forceinline__ float dropped(int i, float x) const {
    return (draws_.word[i / 2] >> (i % 2 * 16) & 0xFFFF) >= threshold_ ? scale_ * x : 0;
  }

 private:
  RandomBlock draws_{};
  uint32_t threshold_;
  float scale_;
};

}  // namespace dlm
