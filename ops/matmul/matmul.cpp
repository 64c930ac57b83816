#include "ops/matmul/matmul.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "engine/tools/op_watch.h"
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

OpDescription describe_stacked(Device& device, const StackedMatmul& op) {
  OpDescription all = describe_matmul(device, op);
  all.flops = 2.0 * op.y.size() * op[0].depth();
  return all;
}

void one_by_one(Device& device, const StackedMatmul& op) {
  for (int64_t i = 0; i < op.count; ++i) dispatch(device, op[i]);
}

OpDescription describe_epilogue(Device&, const EpilogueBackward& op) {
  return {.reads = {{"dy", op.dy}, {"p", op.p}, {"bias", op.bias}},
          .writes = {{"dp", op.dp}, {"dbias", op.dbias}},
          .flops = ((op.p ? 12.0 : 0.0) + (op.dbias ? 1.0 : 0.0)) * op.dy.size(),
          .equation = "dp = dy·activation'(p + bias), dbias += Σ dp"};
}

// What p holds is each device's own affair, so the CPU does without, and then makes its own.
Tensor without_p(Device&, void* forward) {
  static_cast<GeluLayer*>(forward)->p = {};
  return {};
}

Tensor remake_p(Device& cpu, void* backward) {
  GeluLayerBackward& op = *static_cast<GeluLayerBackward*>(backward);
  Tensor p(cpu, op.p.rows, op.p.cols, op.p.dtype);
  dispatch(cpu, Matmul{op.x, false, op.w, true, op.p = p});
  return p;
}

OpDescription describe_gelu(Device&, const GeluLayer& op) {
  return {.reads = {{"x", op.x}, {"w", op.w}, {"bias", op.bias}},
          .writes = {{"y", op.y}},
          .flops = 2.0 * op.y.size() * op.x.cols,
          .arithmetic = op.x.dtype,
          .lay_out_for = without_p,
          .kind = Work::kProducts};
}

OpDescription describe_gelu_backward(Device&, const GeluLayerBackward& op) {
  return {.reads = {{"dz", op.dz}, {"down", op.down}, {"x", op.x}, {"w", op.w}, {"bias", op.bias}},
          .writes = {{"dx", op.dx}, {"dw", op.dw}, {"dbias", op.dbias}},
          .flops = 2.0 * op.p.size() * (op.dz.cols + op.dx.cols + op.dw.cols),
          .arithmetic = op.x.dtype,
          .lay_out_for = remake_p,
          .kind = Work::kProducts};
}

const bool described = describe_ops<describe_matmul, describe_stacked, describe_epilogue, describe_gelu,
                                    describe_gelu_backward>() &&
                       add_kernels<one_by_one, gelu_layer_by_parts, gelu_layer_backward_by_parts>(kComposed);

// The backward pass leaves dp in `handed_on`, if that is given, for an earlier op to take back through w.
Tensor linear_layer(const Tensor& x, const Tensor& w, const Epilogue& epilogue,
                    const std::shared_ptr<Tensor>& handed_on) {
  const Tensor& bias = epilogue.bias;
  const Tensor& residual = epilogue.residual;
  const Activation activation = epilogue.activation;
  expect_shape("linear: w", w, w.rows(), x.cols(), x.dtype());
  expect_shape("linear: bias", bias, 1, w.rows(), DType::kF32);
  expect_shape("linear: residual", residual, x.rows(), w.rows());
  Device& device = x.device();
  const bool tracked = handed_on || Tape::wants(x, w, bias, residual);
  Tensor y(device, x.rows(), w.rows(), residual ? residual.dtype() : epilogue.fp32 ? DType::kF32 : x.dtype());
  Tensor p;
  if (tracked && activation != Activation::kNone) p = Tensor(device, y.rows(), y.cols(), x.dtype());
  dispatch(device, Matmul{x, false, w.for_products(), true, y, bias, residual, activation, p});
  if (!tracked) return y;

  Tape::record(
      [&device, x, w, p, activation, bias, handed_on, dresidual = residual.gradient(), output = y.track()] {
        const Tensor dy = output.take();
        const bool transformed = p || dy.dtype() != x.dtype();
        const Tensor dp = !transformed ? dy : p ? p : Tensor(device, dy.rows(), dy.cols(), x.dtype());
        if (transformed || bias.gradient()) {
          dispatch(device, EpilogueBackward{dy, p, activation, transformed ? dp.view() : Out{},
                                            bias.gradient().accumulate(), p ? bias.view() : In{}});
        }
        if (w.gradient()) dispatch(device, Matmul{dp, true, x, false, w.gradient().accumulate()});
        if (x.gradient()) dispatch(device, Matmul{dp, false, w, false, x.gradient().accumulate()});
        if (handed_on) *handed_on = dp;
        pass_gradient(dresidual, dy);
      });
  return y;
}

}  // namespace

Tensor linear(const Tensor& x, const Tensor& w, const Epilogue& epilogue) {
  return linear_layer(x, w, epilogue, {});
}

Tensor gelu_mlp(const Tensor& x, const Tensor& up, const Tensor& bias, const Tensor& down,
                const Epilogue& epilogue) {
  // A trace shows the parts, and every tensor between them.
  if (OpWatch::active != nullptr) return linear(linear(x, up, {bias, Activation::kGelu}), down, epilogue);
  expect_shape("gelu_mlp: up", up, up.rows(), x.cols(), x.dtype());
  expect_shape("gelu_mlp: bias", bias, 1, up.rows(), DType::kF32);
  expect(static_cast<bool>(bias), "gelu_mlp: the first layer needs a bias");
  Device& device = x.device();
  const bool tracked = Tape::wants(x, up, bias);
  const Tensor both(device, (tracked ? 2 : 1) * x.rows(), up.rows(), x.dtype());
  const Tensor h = both.row_range(0, x.rows()), p = tracked ? both.row_range(x.rows(), x.rows()) : Tensor();
  dispatch(device, GeluLayer{x, up.for_products(), bias, h, p});
  if (!tracked) return linear(h, down, epilogue);
  const auto dz = std::make_shared<Tensor>();
  Tape::record([&device, x, up, bias, down, p, dz] {
    dispatch(device, GeluLayerBackward{*dz, down, x, up, bias, p, x.gradient().accumulate(),
                                       up.gradient().accumulate(), bias.gradient().accumulate()});
  });
  return linear_layer(h, down, epilogue, dz);
}

void gelu_layer_by_parts(Device& device, const GeluLayer& op) {
  dispatch(device, Matmul{op.x, false, op.w, true, op.y, op.bias, {}, Activation::kGelu, op.p});
}

void gelu_layer_backward_by_parts(Device& device, const GeluLayerBackward& op) {
  const Tensor dy(device, op.p.rows, op.p.cols, op.p.dtype);
  dispatch(device, Matmul{op.dz, false, op.down, false, dy});
  dispatch(device, EpilogueBackward{dy, op.p, Activation::kGelu, op.p, op.dbias, op.bias});
  if (op.dw) dispatch(device, Matmul{op.p, true, op.x, false, op.dw});
  if (op.dx) dispatch(device, Matmul{op.p, false, op.w, false, op.dx});
}

}  // namespace dlm
