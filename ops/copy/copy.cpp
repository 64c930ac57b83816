#include "ops/copy/copy.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_copy(Device&, const Copy& op) {
  return {.reads = {{"x", op.x}},
          .writes = {{"y", op.y}},
          .flops = 1.0 * op.x.size(),
          .equation = "y = scale·x, in y's type",
          .backward_equation = "y += scale·x, which hands a gradient on"};
}

const bool described = describe_ops<describe_copy>();

}  // namespace

Tensor cast(const Tensor& x, DType dtype, float scale) {
  Tensor y(x.device(), x.rows(), x.cols(), dtype);
  dispatch(x.device(), Copy{x, scale, y});
  if (Tape::wants(x)) {
    Tape::record([scale, dx = x.gradient(), output = y.track()] {
      const Tensor dy = output.take();
      dispatch(dy.device(), Copy{dy, scale, dx.accumulate()});
    });
  }
  return y;
}

Tensor sum_of(const Tensor& a, const Tensor& b) {
  expect_shape("sum_of: b", b, a.rows(), a.cols());
  Tensor y = empty_like(a);
  overwrite(y, a);
  Accum sum = y;
  sum.add = true;
  dispatch(a.device(), Copy{b, 1, sum});
  if (Tape::wants(a, b)) {
    Tape::record([da = a.gradient(), db = b.gradient(), output = y.track()] {
      const Tensor dy = output.take();
      if (db) dispatch(dy.device(), Copy{dy, 1, db.accumulate()});
      pass_gradient(da, dy);
    });
  }
  return y;
}

void overwrite(const Tensor& target, const Tensor& x) {
  expect_shape("overwrite: x", x, target.rows(), target.cols());
  dispatch(x.device(), Copy{x, 1, target});
}

void pass_gradient(const Gradient& dx, const Tensor& dy) {
  if (dx && !dx.adopt(dy)) dispatch(dy.device(), Copy{dy, 1, dx.accumulate()});
}

}  // namespace dlm
