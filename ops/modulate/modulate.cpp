#include "ops/modulate/modulate.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

Tensor apply(const Tensor& x, const Tensor& which, const Tensor& scale, float offset, const Tensor& shift,
             const Tensor& base) {
  expect_shape("modulate: which", which, x.rows(), 1, DType::kI32);
  expect_shape("modulate: scale", scale, scale.rows(), x.cols());
  expect_shape("modulate: shift", shift, scale.rows(), x.cols());
  expect_shape("modulate: base", base, x.rows(), x.cols());
  expect(!Tape::wants(x, scale, shift, base), "modulate: it has no backward pass");
  Tensor y = empty_like(base ? base : x);
  dispatch(x.device(), ModulateForward{x, which, scale, offset, shift, base, y});
  return y;
}

OpDescription describe_forward(Device&, const ModulateForward& op) {
  return {.reads =
              {{"x", op.x}, {"scale", op.scale}, {"shift", op.shift}, {"base", op.base}, {"which", op.which}},
          .writes = {{"y", op.y}},
          .flops = 3.0 * op.x.size(),
          .equation = "y = base + x·(offset + scale[j]) + shift[j]"};
}

const bool described = describe_ops<describe_forward>();

}  // namespace

Tensor modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& which) {
  return apply(x, which, scale, 1, shift, {});
}

Tensor add_gated(const Tensor& base, const Tensor& x, const Tensor& gate, const Tensor& which) {
  return apply(x, which, gate, 0, {}, base);
}

}  // namespace dlm
