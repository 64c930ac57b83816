#include "engine/cuda/elementwise.cuh"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm {
namespace {

// A thread's eight sums, which move in four 128-bit accesses.
struct alignas(16) EightSums {
  int64_t of[8];
};

// Sums past the end read as 0.
__device__ __forceinline__ EightSums load_sums(const View& view, int64_t col) {
  const int64_t* first = view.row<int64_t>(0) + col;
  if (is_vector(first, view.cols - col)) return *reinterpret_cast<const EightSums*>(first);
  EightSums sums;
#pragma unroll
  for (int i = 0; i < 8; ++i) sums.of[i] = col + i < view.cols ? first[i] : 0;
  return sums;
}

__device__ __forceinline__ void store_sums(const View& view, int64_t col, const EightSums& sums) {
  int64_t* first = view.row<int64_t>(0) + col;
  if (is_vector(first, view.cols - col)) {
    *reinterpret_cast<EightSums*>(first) = sums;
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (col + i < view.cols) first[i] = sums.of[i];
  }
}

// The scale is a power of two, so the conversion to an integer is the only rounding.
__global__ void add_rounded(FixedAdd op) {
  const int64_t col = 8 * thread_in_grid();
  if (col >= op.x.cols) return;
  const Float8 x = load8(op.x, 0, col);
  const View fine = op.sums.col_range(0, op.x.cols);
  EightSums sums = load_sums(fine, col);
  bool overflowed = false;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const bool fits = fabsf(x[i]) < op.limit;  // false for NaN
    if (fits) sums.of[i] += __float2ll_rn(x[i] * FixedSum::kScale);
    overflowed |= !fits && !op.add_coarsely(col + i);
  }
  store_sums(fine, col, sums);
  if (overflowed) atomicOr(&op.overflowed.integer(0), 1);
}

__global__ void take_and_clear(FixedTake op) {
  const int64_t col = 8 * thread_in_grid();
  if (col >= op.result.cols) return;
  const View fine = op.sums.col_range(0, op.result.cols);
  const EightSums sums = load_sums(fine, col);
  const float unit = op.overflowed.integer(0) != 0 ? NAN : 1 / FixedSum::kScale;
  Float8 result;
#pragma unroll
  for (int i = 0; i < 8; ++i) result[i] = static_cast<float>(sums.of[i]) * unit;
  store8(op.result, 0, col, result);
  store_sums(fine, col, {});
  for (int64_t i = col; i < col + 8 && i < fine.cols; ++i) {
    if (i >= op.first_wide()) op.take_coarse(i);
  }
}

void add(Cuda& gpu, const FixedAdd& op) { launch_elementwise(gpu, add_rounded, 1, op.x.cols, op); }

void take(Cuda& gpu, const FixedTake& op) { launch_elementwise(gpu, take_and_clear, 1, op.result.cols, op); }

const bool registered = add_kernels<add, take>("cuda");

}  // namespace
}  // namespace dlm
