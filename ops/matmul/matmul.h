#pragma once

#include "engine/tensor.h"

namespace dlm {

// Both are x·sigmoid(s(x)). SiLU: s = x. GELU, in its tanh form: s = 2·sqrt(2/π)·(x + 0.044715·x³).
enum class Activation : uint8_t { kNone, kGelu, kSilu };
constexpr float kGeluLinear = 1.5957691216057308f, kGeluCubic = kGeluLinear * 0.044715f;

struct Epilogue {
  Tensor bias;  // [1, M], fp32
  Activation activation = Activation::kNone;
  Tensor residual;    // [N, M]
  bool fp32 = false;  // y has the residual's type if there is one, else x's or, with this, fp32
};

// A linear layer with a fused epilogue, for x [N, K] and w [M, K] of one type. Sums are fp32.
//   forward   p = x·wᵀ + bias,  y = activation(p) + residual
//   backward  dp = dy·activation'(p),  dx += dp·w,  dw += dpᵀ·x,  dbias += Σ_rows dp,  dresidual += dy
// Saves x, and x·wᵀ if there is an activation. 2NKM FLOPs forward, twice that backward.
Tensor linear(const Tensor& x, const Tensor& w, const Epilogue& epilogue = {});

// linear(linear(x, up, {bias, kGelu}), down, epilogue). As one op, it lets a device apply GELU's slope inside
// the product that goes back through `down`.
Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& bias, const Tensor& down,
                const Epilogue& epilogue = {});

// y = activation(A·B + bias) + addend, where A is `a` or its transpose, and B likewise. At least one of the
// two is not transposed. `a` and `b` have one type; the other operands may be fp32 or bf16. On the CPU
// a transposed `b` may also come from packed.h.
struct Matmul {
  static constexpr const char* kName = "matmul";
  In a;
  bool a_transposed;
  In b;
  bool b_transposed;
  Accum y;
  In bias;  // this and all below are optional
  In addend;
  Activation activation = Activation::kNone;
  Out before_activation;  // A·B, with no bias: cuBLAS writes it, and nothing needs to write it again

  int64_t depth() const { return a_transposed ? a.rows : a.cols; }
};

// `count` products of one shape, with no epilogue, whose operands each lie one below another. It is composed
// of matmuls, but the CPU gives each thread whole ones.
struct StackedMatmul : Matmul {
  static constexpr const char* kName = "stacked_matmul";
  int64_t count = 1;

  Matmul operator[](int64_t i) const {
    Matmul one = *this;
    for (View* operand : {&one.a, &one.b, &one.y})
      *operand = operand->row_range(operand->rows / count * i, operand->rows / count);
    return one;
  }
};

// dp = dy·activation'(p + bias), in the matmul's type, and dbias. All but dy may be absent; dp may be p.
struct EpilogueBackward {
  static constexpr const char* kName = "epilogue_backward";
  In dy, p;
  Activation activation;
  Out dp;
  Accum dbias;
  In bias;  // only with p
};

// y = gelu(x·wᵀ + bias). This op and the next are composed of the two above, for a device that has no kernel
// for them. A device that has both may keep the bias in p, or not.
struct GeluLayer {
  static constexpr const char* kName = "gelu_layer";
  In x, w, bias;
  Out y;
  Out p;  // optional: x·wᵀ
};

// Its backward pass, from the gradient of y·downᵀ:  dp = (dz·down)·gelu'(p + bias), and on as for `linear`.
struct GeluLayerBackward {
  static constexpr const char* kName = "gelu_layer_backward";
  In dz, down, x, w, bias;
  InOut p;  // it ends as scratch
  Accum dx, dw, dbias;
};

// The composed kernels.
void gelu_layer_by_parts(Device& device, const GeluLayer& op);
void gelu_layer_backward_by_parts(Device& device, const GeluLayerBackward& op);

}  // namespace dlm
