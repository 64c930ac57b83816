#include "engine/cuda/elementwise.cuh"
#include "ops/modulate/modulate.h"

namespace dlm {
namespace {

__global__ void modulate_forward(ModulateForward op) {
  const auto [row, col] = place_of_thread(op.x.cols);
  if (row >= op.x.rows) return;
  const int32_t condition = op.which.integer(row);
  Float8 y = op.base ? load8(op.base, row, col) : Float8{};
  const Float8 x = load8(op.x, row, col), scale = load8(op.scale, condition, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] += x[i] * (op.offset + scale[i]);
  if (op.shift) y += load8(op.shift, condition, col);
  store8(op.y, row, col, y);
}

void forward(Cuda& gpu, const ModulateForward& op) {
  launch_elementwise(gpu, modulate_forward, op.x.rows, op.x.cols, op);
}

const bool registered = add_kernels<forward>("cuda");

}  // namespace
}  // namespace dlm
