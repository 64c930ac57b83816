#pragma once

// How a warp keeps a matrix in registers. The layout is that of mma's accumulators, with or without tensor
// cores: the four lanes of a quad share rows g, g + 8, ..., and lane t of it has columns 2t and 2t + 1 of
// every eight. So a sum along a row takes two shuffles, and one product's result is the next one's operand.

#include "engine/cuda/kernel.cuh"

namespace dlm::flash {

constexpr int kQuad = 4;
constexpr int kSlab = 16;  // the rows of one mma

__device__ __forceinline__ int lane_in_quad() { return lane_index() % kQuad; }

// Where a thread's r-th row lies in its block, when each warp has kSlabs slabs, and its c-th column.
template <int kSlabs>
__device__ __forceinline__ int own_row(int r) {
  return warp_index() * kSlabs * kSlab + 8 * r + lane_index() / kQuad;
}
__device__ __forceinline__ int own_column(int c, int lane = lane_in_quad()) {
  return 8 * (c / 2) + 2 * lane + c % 2;
}

// Element j of lane t becomes element t of lane j. This turns four lanes' pairs of columns into eight
// neighbouring columns for each, which is one 128-bit access.
template <class T>
__device__ __forceinline__ void transpose_in_quad(T (&x)[kQuad]) {
#pragma unroll
  for (int bit = 1; bit < kQuad; bit *= 2) {
    const bool upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      if ((j & bit) != 0) continue;
      const T received = __shfl_xor_sync(kAllLanes, upper ? x[j] : x[j + bit], bit);
      x[j] = upper ? received : x[j];
      x[j + bit] = upper ? x[j + bit] : received;
    }
  }
}

// A thread's part of an fp32 [16·kSlabs, kColumns] matrix. Index it only in unrolled loops.
template <int kSlabs, int kColumns>
struct Fragment {
  static constexpr int kOwnRows = 2 * kSlabs, kOwnColumns = kColumns / kQuad;
  float mma[kSlabs][kColumns / 8][4] = {};

  __device__ float& operator()(int r, int c) { return mma[r / 2][c / 2][2 * (r % 2) + c % 2]; }
  __device__ float operator()(int r, int c) const { return mma[r / 2][c / 2][2 * (r % 2) + c % 2]; }

  // Calls visit(element, r, c).
  template <class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) visit((*this)(r, c), r, c);
    }
  }

  __device__ __forceinline__ void scale_row(int r, float factor) {
#pragma unroll
    for (int c = 0; c < kOwnColumns; ++c) (*this)(r, c) *= factor;
  }

  // Columns 16k to 16k + 15 of a slab, as mma's A operand.
  __device__ __forceinline__ void round_into(uint32_t (&a)[4], int slab, int k) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = 2 * slab + i % 2, c = 4 * k + 2 * (i / 2);
      a[i] = pack_bf16((*this)(r, c), (*this)(r, c + 1));
    }
  }

  // Turns row r, a whole head, by -θ. `angles` is a row of the rope table. A thread has both elements of a
  // pair.
  __device__ __forceinline__ void turn_back(int r, const float* angles) {
#pragma unroll
    for (int c = 0; c < kOwnColumns / 2; ++c) {
      const float cosine = angles[own_column(c)], sine = angles[kColumns / 2 + own_column(c)];
      const float a = (*this)(r, c), b = (*this)(r, c + kOwnColumns / 2);
      (*this)(r, c) = fmaf(a, cosine, b * sine);
      (*this)(r, c + kOwnColumns / 2) = fmaf(b, cosine, -a * sine);
    }
  }

  // Writes factor·(row r) to a view of one row, as far as that has columns. All 32 lanes call it.
  __device__ __forceinline__ void store_row(int r, float factor, const View& line) const {
    const bool is_packed =
        __all_sync(kAllLanes, line.dtype == DType::kBf16 && !line.add && line.cols % 8 == 0 &&
                                  reinterpret_cast<uintptr_t>(line.data) % 16 == 0);
#pragma unroll
    for (int c = 0; c < kOwnColumns; c += 8) {
      const int column = kQuad * c + 8 * lane_in_quad();
      if (is_packed) {  // half the shuffles
        uint32_t pairs[kQuad];
#pragma unroll
        for (int j = 0; j < kQuad; ++j)
          pairs[j] = pack_bf16(factor * (*this)(r, c + 2 * j), factor * (*this)(r, c + 2 * j + 1));
        transpose_in_quad(pairs);
        if (column < line.cols)
          __stwb(reinterpret_cast<uint4*>(line.row<uint16_t>(0) + column),
                 make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]));
        continue;
      }
      float even[kQuad], odd[kQuad];
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        even[j] = factor * (*this)(r, c + 2 * j);
        odd[j] = factor * (*this)(r, c + 2 * j + 1);
      }
      transpose_in_quad(even);
      transpose_in_quad(odd);
      store8(line, 0, column, {{even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]}});
    }
  }
};

// A unit whose warps each make their own products, which are done when the call returns.
struct Synchronous {
  static constexpr int kWarpsTogether = 1, kBlocksAtOnce = 1, kStepsAtOnce = 1;

  template <int kPending = 0, class... Results>
  __device__ static void await(Results&... /*unused*/) {}
};

}  // namespace dlm::flash
