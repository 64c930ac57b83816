#include "ops/adamw/adamw.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"

namespace dlm {
namespace {

OpDescription describe_norm(Device&, const SquaredNorm& op) {
  return {.reads = {{"x", op.x}}, .writes = {{"total", op.total}}, .flops = 2.0 * op.x.size()};
}

OpDescription describe_step(Device&, const AdamStep& op) {
  return {.reads = {{"gradient", op.gradient}, {"squared_norm", op.squared_norm}},
          .writes = {{"rounded", op.state.rounded}},
          .updates = {{"values", op.state.values},
                      {"first", op.state.first},
                      {"second", op.state.second},
                      {"ema", op.state.ema}},
          .flops = 20.0 * op.gradient.size()};
}

const bool described = describe_ops<describe_norm, describe_step>();

}  // namespace

void squared_norm(const Tensor& x, const Tensor& total) {
  expect_shape("squared_norm: x", x, 1, x.cols(), DType::kF32);
  expect_shape("squared_norm: total", total, 1, 1, DType::kF32);
  dispatch(x.device(), SquaredNorm{x, total});
}

void adamw_step(const AdamBuffers<Tensor>& state, const Tensor& gradient, const Tensor& squared_norm,
                const AdamSettings& settings) {
  for (const Tensor* buffer : {&gradient, &state.values, &state.first, &state.second, &state.ema}) {
    expect_shape("adamw: a buffer", *buffer, 1, gradient.cols(), DType::kF32);
  }
  expect_shape("adamw: rounded", state.rounded, 1, gradient.cols(), DType::kBf16);
  dispatch(gradient.device(), AdamStep{{state.values, state.first, state.second, state.ema, state.rounded},
                                       gradient,
                                       squared_norm,
                                       settings});
}

}  // namespace dlm
