// The product is cuBLAS's. Bias, activation and residual are one pass of our own, before or after it, or
// cuBLASLt's epilogue.

#include <bit>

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

void count(Cuda& gpu, const Product& product) {
  const View& c = product.c;
  const int64_t bytes =
      product.a.bytes() + product.b.bytes() + (c.add ? 2 : 1) * c.bytes() + product.before_gelu.bytes();
  if (Tally* tally = gpu.tally())
    tally->note_library_call(
        {Work::kProducts, 2.0 * c.size() * product.depth(), 1.0 * bytes, product.a.dtype});
}

void multiply_plainly(Cuda& gpu, const Product& product) {
  if (product.depth() == 0) return fill_zero(gpu, product.c.add ? View{} : product.c);
  if (!gpu.shape_only()) gpu.blas().multiply(product);
  count(gpu, product);
}

// By cuBLASLt's algorithm of that rank, if there is one for this shape.
bool try_multiply(Cuda& gpu, const Product& product, int rank = 0) {
  const bool done =
      product.suits_algorithms() && (gpu.shape_only() || gpu.blas().try_multiply(product, rank));
  if (done) count(gpu, product);
  return done;
}

constexpr int kProductVariants = Blas::kRanks + 1;

// Variant 0 is cuBLAS's own choice, and the others are cuBLASLt's in the order of its guesses.
void multiply(Cuda& gpu, const Matmul& op, const View& c) {
  const Product product{op.a, op.a_transposed, op.b, op.b_transposed, c};
  gpu.choose(product.site(), product.suits_algorithms() ? kProductVariants : 1, [&](int variant) {
    if (variant == 0 || !try_multiply(gpu, product, variant - 1)) multiply_plainly(gpu, product);
  });
}

Tensor converted(Cuda& gpu, const View& x, DType dtype) {
  Tensor y(gpu, x.rows, x.cols, dtype);
  finish(gpu, {.product = x, .y = y});
  return y;
}

// The bias goes in cuBLASLt's epilogue, but for the last variant, where a pass of ours first fills y with it.
void multiply_with_bias(Cuda& gpu, Product product, const In& bias) {
  gpu.choose(product.site(), kProductVariants, [&](int variant) {
    if (variant < Blas::kRanks) {
      const Tensor vector = converted(gpu, bias, product.c.dtype);
      product.vector = vector;
      if (try_multiply(gpu, product, variant)) return;
    }
    finish(gpu, {.y = product.c, .bias = bias});
    product.c.add = true;
    multiply_plainly(gpu, product);
  });
}

void matmul(Cuda& gpu, const Matmul& op) {
  if (op.y.size() == 0) return;
  if (op.a.dtype == DType::kBf16 && !gpu.has_fast_bf16()) {
    const Tensor a = converted(gpu, op.a, DType::kF32), b = converted(gpu, op.b, DType::kF32);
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
    const Product biased{op.a, op.a_transposed, op.b, op.b_transposed, y, Product::kBias};
    if (op.bias && !op.addend && !y.add && biased.suits_algorithms())
      return multiply_with_bias(gpu, biased, op.bias);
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

// How much of a GELU layer's work goes in cuBLASLt's epilogues. Each includes those before it, and all but
// the first keep the bias in p. So both passes must ask the same site.
enum Fusion { kNothing, kActivation, kSlope, kBiasGradient, kFusions };

void choose_fusion(Cuda& gpu, const In& x, const In& w, const std::function<void(int)>& work) {
  gpu.choose(concat("gelu.", std::bit_ceil<uint64_t>(x.rows), "x", x.cols, "x", w.rows),
             x.dtype == DType::kBf16 && gpu.has_fast_bf16() ? kFusions : 1, work);
}

void gelu_layer(Cuda& gpu, const GeluLayer& op) {
  choose_fusion(gpu, op.x, op.w, [&](int fusion) {
    if (fusion == kNothing) return gelu_layer_by_parts(gpu, op);
    const Tensor bias = converted(gpu, op.bias, op.y.dtype);
    if (try_multiply(gpu, {op.x, false, op.w, true, op.y, Product::kGelu, bias, op.p})) return;
    const View p = op.p ? op.p : op.y;
    dispatch(gpu, Matmul{op.x, false, op.w, true, p, op.bias});
    finish(gpu, {.product = p, .y = op.y, .activation = Activation::kGelu});
  });
}

// Does nothing and returns false if cuBLASLt cannot apply the slope. The epilogue that also sums dp would
// round the sums to bf16, so they come from the weight's product, which is fp32.
bool try_slope_in_epilogue(Cuda& gpu, const GeluLayerBackward& op, bool with_sums) {
  const Tensor dp(gpu, op.p.rows, op.p.cols, op.p.dtype), sums(gpu, 1, op.p.cols);
  if (!try_multiply(gpu, {op.dz, false, op.down, false, dp, Product::kGeluSlope, {}, op.p})) return false;
  if (with_sums && op.dbias && try_multiply(gpu, {dp, true, op.x, false, op.dw, Product::kSums, sums})) {
    finish(gpu, {.product = sums, .y = op.dbias});
  } else {
    if (op.dbias) dispatch(gpu, EpilogueBackward{.dy = dp, .dbias = op.dbias});
    if (op.dw) dispatch(gpu, Matmul{dp, true, op.x, false, op.dw});
  }
  if (op.dx) dispatch(gpu, Matmul{dp, false, op.w, false, op.dx});
  return true;
}

void gelu_layer_backward(Cuda& gpu, const GeluLayerBackward& op) {
  choose_fusion(gpu, op.x, op.w, [&](int fusion) {
    if (fusion >= kSlope && try_slope_in_epilogue(gpu, op, fusion == kBiasGradient)) return;
    GeluLayerBackward rest = op;
    if (fusion != kNothing) rest.bias = {};
    gelu_layer_backward_by_parts(gpu, rest);
  });
}

const bool registered = add_kernels<matmul, epilogue_backward, gelu_layer, gelu_layer_backward>("cuda");

}  // namespace
}  // namespace dlm
