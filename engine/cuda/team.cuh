#pragma once

#include "engine/cuda/kernel.cuh"

namespace dlm {

// The threads that share a row and sum along it, eight neighbouring columns each. Up to 256 columns, a team
// is a power of two of a warp's lanes, and a block holds several teams. A wider row's team is the whole
// block. The order of a sum depends on the width alone.
class Team {
 public:
  static constexpr int kLargest = 256;

  explicit Team(int64_t cols) {
    while (span() < cols && size_ < kLargest) size_ += size_ < kWarp ? size_ : kWarp;
  }

  Threads threads() const { return {size_ > kWarp ? size_ : kLargest}; }
  Blocks blocks(int64_t teams) const { return {ceil_div(teams, threads().x / size_)}; }
  // A wider row is cut into slices of one span, along the grid's y.
  Blocks sliced_blocks(int64_t teams, int64_t cols) const {
    return {blocks(teams).x, ceil_div(cols, span())};
  }
  // The columns that the team covers at once: all of them, unless there are more than 2048.
  DLM_HOST_DEVICE int span() const { return 8 * size_; }

  // The team's number in the grid. The last block may hold teams with no work, which may return at once.
  __device__ int64_t index() const {
    return int64_t{blockIdx.x} * (blockDim.x / size_) + threadIdx.x / size_;
  }
  __device__ int first_col() const { return static_cast<int>(threadIdx.x % size_) * 8; }
  __device__ int64_t sliced_col() const { return int64_t{blockIdx.y} * span() + first_col(); }
  __device__ bool is_leader() const { return first_col() == 0; }

  // Every thread of the team calls it, and all get the same bits.
  __device__ float sum(float value) const {
    if (size_ > kWarp) return block_sum(value);
    const unsigned members = kAllLanes >> (kWarp - size_) << (lane_index() & -size_);
    for (int distance = size_ / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(members, value, distance);
    }
    return value;
  }

 private:
  int size_ = 1;
};

}  // namespace dlm
