#include "engine/cuda/kernel.cuh"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm {
namespace {

// A thread takes one value, so that each of a warp's accesses covers whole sectors.
constexpr int kThreads = 256;

// The scale is a power of two, so the conversion to an integer is the only rounding.
__global__ void add_rounded(FixedAdd op) {
  const int64_t i = thread_in_grid();
  if (i >= op.x.cols) return;
  const float x = op.x.row<float>(0)[i];
  const bool fits = fabsf(x) < op.limit;  // false for NaN
  op.sums.row<int64_t>(0)[i] += __float2ll_rn(fits ? x * FixedSum::kScale : 0);
  if (!fits && !op.add_coarsely(i)) atomicOr(&op.overflowed.integer(0), 1);
}

__global__ void take_and_clear(FixedTake op) {
  const int64_t i = thread_in_grid();
  if (i >= op.result.cols) return;
  int64_t& sum = op.sums.row<int64_t>(0)[i];
  const float unit = op.overflowed.integer(0) != 0 ? NAN : 1 / FixedSum::kScale;
  op.result.row<float>(0)[i] = static_cast<float>(sum) * unit;
  sum = 0;
  if (i >= op.first_wide()) op.take_coarse(i);
}

void add(Cuda& gpu, const FixedAdd& op) {
  gpu.launch(add_rounded, Blocks{ceil_div(op.x.cols, kThreads)}, Threads{kThreads}, op);
}

void take(Cuda& gpu, const FixedTake& op) {
  gpu.launch(take_and_clear, Blocks{ceil_div(op.result.cols, kThreads)}, Threads{kThreads}, op);
}

const bool registered = add_kernels<add, take>("cuda");

}  // namespace
}  // namespace dlm
