#include "ops/swiglu/swiglu.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const SwigluForward& op) {
  return {.reads = {{"x", op.x}},
          .writes = {{"y", op.y}},
          .flops = 5.0 * op.y.size(),
          .equation = "y = gate·s·up, with s = sigmoid(gate)"};
}

OpDescription describe_backward(Device&, const SwigluBackward& op) {
  return {.reads = {{"x", op.x}, {"dy", op.dy}},
          .writes = {{"dx", op.dx}},
          .flops = 12.0 * op.dy.size(),
          .equation = "dgate += dy·up·s·(1 + gate·(1 - s)), dup += dy·gate·s"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Tensor swiglu(const Tensor& x) {
  expect(x.cols() % 2 == 0, "swiglu: x needs an even number of columns, not ", x.cols());
  Tensor y(x.device(), x.rows(), x.cols() / 2, x.dtype());
  dispatch(x.device(), SwigluForward{x, y});
  if (Tape::wants(x)) {
    Tape::record([x, output = y.track()] {
      dispatch(x.device(), SwigluBackward{output.take(), x, x.gradient().accumulate()});
    });
  }
  return y;
}

}  // namespace dlm
