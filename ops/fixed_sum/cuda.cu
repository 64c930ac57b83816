#include "engine/cuda/kernel.cuh"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm {
namespace {

// A thread takes one value, so that each of a warp's accesses covers whole sectors.
constexpr int kThreads = 256;

// Adds element i of x to `sum`, or to its coarse sum, and returns whether either could take it. The scale is
// a power of two, so the conversion to an integer is the only rounding.
__device__ __forceinline__ bool add_element(const FixedAdd& op, int64_t i, int64_t& sum) {
  const float x = op.x.row<float>(0)[i];
  const bool fits = fabsf(x) < op.limit;  // false for NaN
  sum += __float2ll_rn(fits ? x * FixedSum::kScale : 0);
  return fits || op.add_coarsely(i);
}

__global__ void add_rounded(FixedAdd op) {
  const int64_t i = thread_in_grid();
  if (i >= op.x.cols) return;
  int64_t sum = op.starts ? 0 : op.sums.row<int64_t>(0)[i];
  if (!add_element(op, i, sum)) atomicOr(&op.overflowed.integer(0), 1);
  op.sums.row<int64_t>(0)[i] = sum;
}

__global__ void take_sums(FixedTake op) {
  const int64_t i = thread_in_grid();
  if (i >= op.result.cols) return;
  int64_t sum = op.sums.row<int64_t>(0)[i];
  const bool is_sound = (!op.x || add_element(op, i, sum)) && op.overflowed.integer(0) == 0;
  op.result.row<float>(0)[i] = static_cast<float>(sum) * (is_sound ? 1 / FixedSum::kScale : NAN);
  if (i >= op.first_wide()) op.take_coarse(i);
}

void add(Cuda& gpu, const FixedAdd& op) {
  gpu.launch(add_rounded, Blocks{ceil_div(op.x.cols, kThreads)}, Threads{kThreads}, op);
}

void take(Cuda& gpu, const FixedTake& op) {
  gpu.launch(take_sums, Blocks{ceil_div(op.result.cols, kThreads)}, Threads{kThreads}, op);
}

const bool registered = add_kernels<add, take>("cuda");

}  // namespace
}  // namespace dlm
