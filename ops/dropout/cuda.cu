#include "engine/cuda/elementwise.cuh"
#include "ops/dropout/cuda_mask.cuh"

namespace dlm {
namespace {

__global__ void drop_columns(Dropout op) {
  const auto [row, col] = place_of_thread(op.x.cols);
  if (row >= op.x.rows) return;
  const Float8 x = load8(op.x, row, col);
  Float8 y = op.base ? load8(op.base, row, col) : Float8{};
  const ColumnMask mask(op, row, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] += mask.dropped(i, x[i]);
  store8(op.y, row, col, y);
}

void drop(Cuda& gpu, const Dropout& op) {
  if (op.y) launch_elementwise(gpu, drop_columns, op.x.rows, op.x.cols, op);
}

const bool registered = add_kernels<drop>("cuda");

}  // namespace
}  // namespace dlm
