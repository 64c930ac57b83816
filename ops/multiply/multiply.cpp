#include "ops/multiply/multiply.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_product(Device&, const Multiply& op) {
  return {.reads = {{"a", op.a}, {"b", op.b}},
          .writes = {{"y", op.y}},
          .flops = 1.0 * op.a.size(),
          .equation = "y = a·b"};
}

const bool described = describe_ops<describe_product>();

}  // namespace

Tensor product_of(const Tensor& a, const Tensor& b) {
  expect_shape("product_of: b", b, a.rows(), a.cols());
  Tensor y = empty_like(a);
  dispatch(a.device(), Multiply{a, b, y});
  if (Tape::wants(a, b)) {
    Tape::record([a, b, output = y.track()] {
      const Tensor dy = output.take();
      if (a.gradient()) dispatch(a.device(), Multiply{dy, b, a.gradient().accumulate()});
      if (b.gradient()) dispatch(a.device(), Multiply{dy, a, b.gradient().accumulate()});
    });
  }
  return y;
}

}  // namespace dlm
