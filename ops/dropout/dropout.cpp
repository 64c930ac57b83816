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

double DropoutMask::factor(int64_t n, int64_t c) const {
  if (threshold == 0) return 1;
  const uint32_t word = stream.word(ids.integer(n, 0), ids.integer(n, 1), c / 2);
  return (c % 2 == 0 ? word & 0xffff : word >> 16) >= threshold ? scale : 0;
}

DropoutMask dropout_mask(float rate, const Stream& stream, const Tensor& ids) {
  expect(rate >= 0 && rate < 1, "dropout: the rate must be at least 0 and below 1");
  expect(rate == 0 || ids, "dropout: a mask needs its rows' ids");
  const auto threshold = static_cast<uint32_t>(rate * 65536);
  return {ids, stream, threshold, 65536.f / (65536 - threshold)};
}

Tensor dropout(const Tensor& x, float rate, const Stream& stream, const Tensor& ids, const Tensor& base) {
  expect_shape("dropout: ids", ids, x.rows(), 2, DType::kI32);
  expect_shape("dropout: base", base, x.rows(), x.cols());
  Tensor y = empty_like(base ? base : x);
  dispatch(x.device(), Dropout{dropout_mask(rate, stream, ids), x, base, y});
  if (Tape::wants(x, base)) {
    Tape::record([rate, stream, ids, dx = x.gradient(), dbase = base.gradient(), output = y.track()] {
      const Tensor dy = output.take();
      if (dx) dispatch(dy.device(), Dropout{dropout_mask(rate, stream, ids), dy, {}, dx.accumulate()});
      pass_gradient(dbase, dy);
    });
  }
  return y;
}

}  // namespace dlm
