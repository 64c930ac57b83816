#include "ops/dropout/dropout.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

OpDescription describe_dropout(Device&, const Dropout& op) {
  return {.reads = {{"x", op.x}, {"base", op.base}, {"ids", op.ids}},
          .writes = {{"y", op.y}},
          .flops = (op.base ? 2.0 : 1.0) * op.x.size()};
}

const bool described = describe_ops<describe_dropout>();

}  // namespace

Tensor dropout(const Tensor& x, float rate, const Stream& stream, const Tensor& ids, const Tensor& base) {
  expect(rate >= 0 && rate < 1, "dropout: the rate must be at least 0 and below 1");
  expect_shape("dropout: ids", ids, x.rows(), 2, DType::kI32);
  expect_shape("dropout: base", base, x.rows(), x.cols());
  const auto threshold = static_cast<uint32_t>(rate * 65536);
  const float scale = 65536.f / (65536 - threshold);
  Tensor y = empty_like(base ? base : x);
  dispatch(x.device(), Dropout{x, ids, base, stream, threshold, scale, y});
  if (Tape::wants(x, base)) {
    Tape::record(
        [ids, stream, threshold, scale, dx = x.gradient(), dbase = base.gradient(), output = y.track()] {
          const Tensor dy = output.take();
          if (dx) dispatch(dy.device(), Dropout{dy, ids, {}, stream, threshold, scale, dx.accumulate()});
          pass_gradient(dbase, dy);
        });
  }
  return y;
}

}  // namespace dlm
