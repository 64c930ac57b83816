#include "engine/cuda/elementwise.cuh"
#include "engine/cuda/random.cuh"
#include "engine/cuda/team.cuh"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

__global__ void noise_forward(NoiseForward op) {
  const auto [row, col] = place_of_thread(op.e.cols);
  if (row >= op.e.rows) return;
  const NoiseLevel<float> level(op.gamma.get(row));
  const Float8 e = load8(op.e, row, col), epsilon = draw_normals(op.stream, op.ids, row, col);
  Float8 z;
#pragma unroll
  for (int i = 0; i < 8; ++i) z[i] = level.alpha * e[i] + level.sigma * epsilon[i];
  store8(op.z, row, col, z);
}

// A team takes a row. Past its end dz reads as 0, so the spare draws add nothing to dγ.
__global__ void noise_backward(NoiseBackward op, Team team) {
  const int64_t row = team.index();
  if (row >= op.e.rows) return;
  const NoiseLevel<float> level(op.gamma.get(row));
  const float alpha_slope = -level.alpha * level.sigma2 / 2, sigma_slope = level.sigma * level.alpha2 / 2;
  float dgamma = 0;
  for (int64_t col = team.first_col(); col < op.e.cols; col += team.span()) {
    const Float8 dz = load8(op.dz, row, col);
    if (op.de) {
      Float8 de;
#pragma unroll
      for (int i = 0; i < 8; ++i) de[i] = level.alpha * dz[i];
      store8(op.de, row, col, de);
    }
    if (op.dgamma) {
      const Float8 e = load8(op.e, row, col), epsilon = draw_normals(op.stream, op.ids, row, col);
#pragma unroll
      for (int i = 0; i < 8; ++i) dgamma += dz[i] * (alpha_slope * e[i] + sigma_slope * epsilon[i]);
    }
  }
  dgamma = team.sum(dgamma);
  if (op.dgamma && team.is_leader()) op.dgamma.put(row, 0, dgamma);
}

void forward(Cuda& gpu, const NoiseForward& op) {
  launch_elementwise(gpu, noise_forward, op.e.rows, op.e.cols, op);
}

void backward(Cuda& gpu, const NoiseBackward& op) {
  const Team team(op.e.cols);
  gpu.launch(noise_backward, team.blocks(op.e.rows), team.threads(), op, team);
}

const bool registered = add_kernels<forward, backward>("cuda");

}  // namespace
}  // namespace dlm
