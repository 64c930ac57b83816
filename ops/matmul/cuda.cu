// The product is cuBLAS's. Bias, activation and residual are one pass of our own, before or after it.

#include "engine/cuda/blas.h"
#include "engine/cuda/column_sum.h"
#include "engine/cuda/kernel.cuh"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

// A thread takes eight columns, a warp a strip of one row, and a block kWarps rows of that strip.
constexpr int kWarps = 8, kStripCols = 8 * kWarp;
constexpr int kRowsPerPartialSum = 64;

__device__ int64_t first_col() { return int64_t{blockIdx.y} * kStripCols + 8 * threadIdx.x; }

// The activation is x·gate(x), with gate = sigmoid(s(x)).
__device__ float gate_of(Activation activation, float x) {
  const float s = activation == Activation::kGelu ? x * (kGeluLinear + kGeluCubic * x * x) : x;
  return __fdividef(1.0f, 1 + __expf(-s));
}

__device__ float slope_of(Activation activation, float x) {
  const float gate = gate_of(activation, x);
  const float ds = activation == Activation::kGelu ? kGeluLinear + 3 * kGeluCubic * x * x : 1;
  return gate + x * gate * (1 - gate) * ds;
}

// y = activation(product + bias) + addend. Whatever is absent counts as zero.
struct Finish {
  In product;
  Accum y;
  In bias, addend;
  Activation activation = Activation::kNone;
  Out before_activation;
};

__global__ void finish_rows(Finish op) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.y, col = first_col();
  if (row >= op.y.rows || col >= op.y.cols) return;
  Float8 x = op.product ? load8(op.product, row, col) : Float8{};
  if (op.before_activation) store8(op.before_activation, row, col, x);
  if (op.bias) x += load8(op.bias, 0, col);
  if (op.activation != Activation::kNone) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= gate_of(op.activation, x[i]);
  }
  if (op.addend) x += load8(op.addend, row, col);
  store8(op.y, row, col, x);
}

void finish(Cuda& gpu, const Finish& op) {
  const Blocks blocks{ceil_div(op.y.rows, kWarps), ceil_div(op.y.cols, kStripCols)};
  gpu.launch(finish_rows, blocks, Threads{kWarp, kWarps}, op);
  const int64_t bytes = op.product.bytes() + (op.y.add ? 2 : 1) * op.y.bytes() + op.addend.bytes() +
                        op.before_activation.bytes();
  gpu.state({.bytes = 1.0 * bytes});
}

void multiply(Cuda& gpu, const Matmul& op, const View& product) {
  if (op.depth() == 0) return fill_zero(gpu, product.add ? View{} : product);
  if (!gpu.shape_only()) gpu.blas().multiply(op.a, op.a_transposed, op.b, op.b_transposed, product);
  if (Tally* tally = gpu.tally()) {
    const int64_t bytes = op.a.bytes() + op.b.bytes() + (product.add ? 2 : 1) * product.bytes();
    tally->note_library_call({Work::kProducts, 2.0 * product.size() * op.depth(), 1.0 * bytes, op.a.dtype});
  }
}

Tensor widened(Cuda& gpu, const View& narrow) {
  Tensor wide(gpu, narrow.rows, narrow.cols);
  finish(gpu, {.product = narrow, .y = wide});
  return wide;
}

void matmul(Cuda& gpu, const Matmul& op) {
  if (op.y.size() == 0) return;
  if (op.a.dtype == DType::kBf16 && !gpu.has_fast_bf16()) {
    const Tensor a = widened(gpu, op.a), b = widened(gpu, op.b);
    Matmul wide = op;
    wide.a = a;
    wide.b = b;
    return matmul(gpu, wide);
  }
  const auto cublas_can_write = [&](const View& view) {
    return view && (view.dtype == DType::kF32 || op.a.dtype == DType::kBf16);
  };

  // With no activation the other terms go first, and cuBLAS adds to them while it computes.
  if (op.activation == Activation::kNone && !op.before_activation && cublas_can_write(op.y)) {
    View y = op.y;
    if (op.bias || op.addend) {
      finish(gpu, {.y = y, .bias = op.bias, .addend = op.addend});
      y.add = true;
    }
    return multiply(gpu, op, y);
  }

  const bool in_place = cublas_can_write(op.before_activation);
  const Tensor scratch =
      in_place ? Tensor{}
               : Tensor(gpu, op.y.rows, op.y.cols, cublas_can_write(op.y) ? op.y.dtype : DType::kF32);
  const View product = in_place ? op.before_activation : scratch.view();
  multiply(gpu, op, product);
  finish(gpu, {product, op.y, op.bias, op.addend, op.activation, in_place ? Out{} : op.before_activation});
}

struct WarpSums {
  float of[kWarps][8][kWarp];  // lanes last: no bank conflicts
};

// Block i takes 64 rows, and leaves their column sums in row i of dbias.
__global__ void backward_rows(EpilogueBackward op) {
  const int64_t col = first_col(), first_row = int64_t{blockIdx.x} * kRowsPerPartialSum;
  const int64_t end = col < op.dy.cols ? min(first_row + kRowsPerPartialSum, op.dy.rows) : 0;
  const Float8 bias = op.bias ? load8(op.bias, 0, col) : Float8{};
  Float8 sum{};
  for (int64_t row = first_row + threadIdx.y; row < end; row += kWarps) {
    Float8 dp = load8(op.dy, row, col);
    if (op.activation != Activation::kNone) {
      const Float8 p = load8(op.p, row, col);
#pragma unroll
      for (int i = 0; i < 8; ++i) dp[i] *= slope_of(op.activation, p[i] + bias[i]);
    }
    if (op.dp) store8(op.dp, row, col, dp);
    sum += dp;
  }
  if (!op.dbias) return;

  auto& sums = static_shared<WarpSums>();
#pragma unroll
  for (int i = 0; i < 8; ++i) sums.of[threadIdx.y][i][threadIdx.x] = sum[i];
  __syncthreads();
  if (threadIdx.y > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += sums.of[warp][i][threadIdx.x];
  }
  store8(op.dbias, blockIdx.x, col, sum);
}

// The bias's gradient is summed in a fixed tree: runs of rows, then the columns of their sums.
void epilogue_backward(Cuda& gpu, const EpilogueBackward& op) {
  const int64_t parts = ceil_div(op.dy.rows, kRowsPerPartialSum), strips = ceil_div(op.dy.cols, kStripCols);
  const Threads threads{kWarp, kWarps};
  if (!op.dbias || parts <= 1) {
    return gpu.launch(backward_rows, Blocks{std::max<int64_t>(parts, 1), strips}, threads, op);
  }
  const Tensor partial(gpu, parts, op.dy.cols);
  gpu.launch(backward_rows, Blocks{parts, strips}, threads,
             EpilogueBackward{op.dy, op.p, op.activation, op.dp, partial, op.bias});
  sum_columns(gpu, partial, op.dbias);
}

const bool registered = add_kernels<matmul, epilogue_backward>("cuda");

}  // namespace
}  // namespace dlm
