// In each kernel a thread takes eight neighbours of the flat matrix.

#include "engine/cuda/elementwise.cuh"
#include "ops/muon/muon.h"

namespace dlm {
namespace {

__global__ void add_momentum(MuonMomentum op) {
  const int64_t col = 8 * thread_in_grid();
  if (col >= op.u.cols) return;
  Float8 u = load8(op.gradient, 0, col), first = load8(op.first, 0, col);
  const float share = (1 - op.beta) * clip_scale(op.squared_norm, op.clip);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    first[i] = op.beta * first[i] + share * u[i];
    u[i] = op.beta * first[i] + share * u[i];
  }
  store8(op.first, 0, col, first);
  store8(op.u, 0, col, u);
}

__global__ void divide_by_norm(MuonNormalise op) {
  const int64_t col = 8 * thread_in_grid();
  if (col >= op.u.cols) return;
  Float8 x = load8(op.u, 0, col);
  const float scale = op.scale();
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] *= scale;
  store8(op.x, 0, col, x);
}

__global__ void update_matrix(MuonUpdate op) {
  const int64_t col = 8 * thread_in_grid();
  if (col >= op.x.cols) return;
  const Float8 x = load8(op.x, 0, col);
  Float8 values = load8(op.values, 0, col), ema = op.ema ? load8(op.ema, 0, col) : Float8{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] -= op.rate * x[i] + op.shrink * values[i];
    ema[i] += (1 - op.ema_decay) * (values[i] - ema[i]);
  }
  store8(op.values, 0, col, values);
  if (op.ema) store8(op.ema, 0, col, ema);
  if (op.rounded) store8(op.rounded, 0, col, values);
}

void momentum(Cuda& gpu, const MuonMomentum& op) { launch_elementwise(gpu, add_momentum, 1, op.u.cols, op); }

void normalise(Cuda& gpu, const MuonNormalise& op) {
  launch_elementwise(gpu, divide_by_norm, 1, op.u.cols, op);
}

void update(Cuda& gpu, const MuonUpdate& op) { launch_elementwise(gpu, update_matrix, 1, op.x.cols, op); }

const bool registered = add_kernels<momentum, normalise, update>("cuda");

}  // namespace
}  // namespace dlm
