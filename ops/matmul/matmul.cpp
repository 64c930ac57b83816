#include "ops/matmul/matmul.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

OpDescription describe_matmul(Device&, const Matmul& op) {
  return {.reads = {{op.a_transposed ? "aᵀ" : "a", op.a},
                    {op.b_transposed ? "bᵀ" : "b", op.b},
                    {"addend", op.addend},
                    {"bias", op.bias}},
          .writes = {{"y", op.y}, {"before_activation", op.before_activation}},
          .flops = 2.0 * op.y.size() * op.depth(),
          .arithmetic = op.a.dtype,
          .kind = Work::kProducts,
          .equation = "y = activation(a·bᵀ + bias) + addend",
          .backward_equation = "dw += dpᵀ·x if a is transposed, else dx += dp·w"};
}

OpDescription describe_epilogue(Device&, const EpilogueBackward& op) {
  return {.reads = {{"dy", op.dy}, {"p", op.p}, {"bias", op.bias}},
          .writes = {{"dp", op.dp}, {"dbias", op.dbias}},
          .flops = ((op.p ? 12.0 : 0.0) + (op.dbias ? 1.0 : 0.0)) * op.dy.size(),
          .equation = "dp = dy·activation'(p + bias), dbias += Σ dp"};
}

const bool described = describe_ops<describe_matmul, describe_epilogue>();

}  // namespace

Tensor linear(const Tensor& x, const Tensor& w, const Epilogue& epilogue) {
  const Tensor& bias = epilogue.bias;
  const Tensor& residual = epilogue.residual;
  const Activation activation = epilogue.activation;
  expect_shape("linear: w", w, w.rows(), x.cols(), x.dtype());
  expect_shape("linear: bias", bias, 1, w.rows(), DType::kF32);
  expect_shape("linear: residual", residual, x.rows(), w.rows());
  Device& device = x.device();
  const bool tracked = Tape::wants(x, w, bias, residual);
  Tensor y(device, x.rows(), w.rows(), residual ? residual.dtype() : epilogue.fp32 ? DType::kF32 : x.dtype());
  Tensor p;
  if (tracked && activation != Activation::kNone) p = Tensor(device, y.rows(), y.cols(), x.dtype());
  dispatch(device, Matmul{x, false, w.for_products(), true, y, bias, residual, activation, p});
  if (!tracked) return y;

  Tape::record([&device, x, w, p, activation, bias, dresidual = residual.gradient(), output = y.track()] {
    const Tensor dy = output.take();
    const bool transformed = p || dy.dtype() != x.dtype();
    const Tensor dp = !transformed ? dy : p ? p : Tensor(device, dy.rows(), dy.cols(), x.dtype());
    if (transformed || bias.gradient()) {
      dispatch(device, EpilogueBackward{dy, p, activation, transformed ? dp.view() : Out{},
                                        bias.gradient().accumulate(), p ? bias.view() : In{}});
    }
    if (w.gradient()) dispatch(device, Matmul{dp, true, x, false, w.gradient().accumulate()});
    if (x.gradient()) dispatch(device, Matmul{dp, false, w, false, x.gradient().accumulate()});
    pass_gradient(dresidual, dy);
  });
  return y;
}

}  // namespace dlm
