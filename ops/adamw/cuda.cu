#include "engine/cuda/column_sum.h"
#include "engine/cuda/kernel.cuh"
#include "ops/adamw/adamw.h"

namespace dlm {
namespace {

constexpr int kNormThreads = 256, kNormRounds = 4, kNormBlockValues = 8 * kNormThreads * kNormRounds;
constexpr int kUpdateThreads = 256;

// A block sums the squares of 8192 neighbours into its row of `parts`.
__global__ void sum_block_squares(In x, Out parts) {
  const int64_t first = int64_t{blockIdx.x} * kNormBlockValues + 8 * threadIdx.x;
  float squares = 0;
#pragma unroll
  for (int round = 0; round < kNormRounds; ++round) {
    const Float8 values = load8(x, 0, first + round * 8 * kNormThreads);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
  }
  squares = block_sum(squares);
  if (threadIdx.x == 0) parts.put(blockIdx.x, 0, squares);
}

// A thread takes one parameter, so that each of a warp's accesses covers whole sectors, and starts all five
// of its loads before it needs any.
__global__ void update_parameters(AdamStep op) {
  const int64_t i = thread_in_grid();
  if (i >= op.gradient.cols) return;
  const auto mine = [i](const View& buffer) -> float& { return buffer.row<float>(0)[i]; };
  const AdamBuffers<InOut>& state = op.state;
  const float gradient = mine(op.gradient);
  float first = mine(state.first), second = mine(state.second), value = mine(state.values),
        ema = state.ema ? mine(state.ema) : 0;
  const AdamSettings& s = op.settings;
  const float g = clip_scale(op.squared_norm, s.clip) * gradient;
  first = s.beta1 * first + (1 - s.beta1) * g;
  second = s.beta2 * second + (1 - s.beta2) * g * g;
  const float direction = s.first_correction * first / (sqrtf(s.second_correction * second) + s.eps);
  value -= s.learning_rate * (direction + s.weight_decay * value);
  if (fabsf(value) > s.limit) value = copysignf(s.limit, value);
  ema += (1 - s.ema_decay) * (value - ema);
  mine(state.first) = first;
  mine(state.second) = second;
  mine(state.values) = value;
  if (state.ema) mine(state.ema) = ema;
  if (state.rounded) state.rounded.put(0, i, value);
}

void sum_squares(Cuda& gpu, const SquaredNorm& op) {
  const Tensor parts(gpu, ceil_div(op.x.cols, kNormBlockValues), 1);
  gpu.launch(sum_block_squares, Blocks{parts.rows()}, Threads{kNormThreads}, op.x, parts.view());
  sum_columns(gpu, parts, op.total);
}

void step(Cuda& gpu, const AdamStep& op) {
  gpu.launch(update_parameters, Blocks{ceil_div(op.gradient.cols, kUpdateThreads)}, Threads{kUpdateThreads},
             op);
}

const bool registered = add_kernels<sum_squares, step>("cuda");

}  // namespace
}  // namespace dlm
