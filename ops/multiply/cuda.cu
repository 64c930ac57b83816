#include "engine/cuda/elementwise.cuh"
#include "ops/multiply/multiply.h"

namespace dlm {
namespace {

__global__ void multiply_elements(Multiply op) {
  const auto [row, col] = place_of_thread(op.a.cols);
  if (row >= op.a.rows) return;
  Float8 a = load8(op.a, row, col), b = load8(op.b, row, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) a[i] *= b[i];
  store8(op.y, row, col, a);
}

void multiply(Cuda& gpu, const Multiply& op) {
  launch_elementwise(gpu, multiply_elements, op.a.rows, op.a.cols, op);
}

const bool registered = add_kernels<multiply>("cuda");

}  // namespace
}  // namespace dlm
