#include "ops/modulate/modulate.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

Tensor apply(const Tensor& x, const Tensor& which, const Tensor& scale, float offset, const Tensor& shift,
             const Tensor& base) {
  expect_shape("modulate: which", which, x.rows(), 1, DType::kI32);
  expect_shape("modulate: scale", scale, scale.rows(), x.cols());
  expect_shape("modulate: shift", shift, scale.rows(), x.cols());
  expect_shape("modulate: base", base, x.rows(), x.cols());
  Tensor y = empty_like(base ? base : x);
  dispatch(x.device(), ModulateForward{x, which, scale, offset, shift, base, y});
  if (Tape::wants(x, scale, shift, base)) {
    Tape::record(
        [x, which, scale, offset, dshift = shift.gradient(), dbase = base.gradient(), output = y.track()] {
          const Tensor dy = output.take();
          dispatch(x.device(), ModulateBackward{dy, x, which, scale, offset, x.gradient().accumulate(),
                                                scale.gradient().accumulate(), dshift.accumulate()});
          pass_gradient(dbase, dy);
        });
  }
  return y;
}

OpDescription describe_forward(Device&, const ModulateForward& op) {
  return {.reads =
              {{"x", op.x}, {"scale", op.scale}, {"shift", op.shift}, {"base", op.base}, {"which", op.which}},
          .writes = {{"y", op.y}},
          .flops = 3.0 * op.x.size()};
}

OpDescription describe_backward(Device&, const ModulateBackward& op) {
  return {.reads = {{"x", op.x}, {"scale", op.scale}, {"dy", op.dy}, {"which", op.which}},
          .writes = {{"dx", op.dx}, {"dscale", op.dscale}, {"dshift", op.dshift}},
          .flops = 5.0 * op.x.size()};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Tensor modulate(const Tensor& x, const Tensor& scale, const Tensor& shift, const Tensor& which) {
  return apply(x, which, scale, 1, shift, {});
}

Tensor add_gated(const Tensor& base, const Tensor& x, const Tensor& gate, const Tensor& which) {
  return apply(x, which, gate, 0, {}, base);
}

}  // namespace dlm
