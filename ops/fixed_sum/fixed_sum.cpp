#include "ops/fixed_sum/fixed_sum.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"

namespace dlm {
namespace {

// An update counts as a read and a write, so sums that see only one of the two count by half.
OpDescription describe_add(Device&, const FixedAdd& op) {
  return {.reads = {{"x", op.x}},
          .updates = {{"sums", op.sums, op.sums.size() / (op.starts ? 2 : 1)}, {"overflowed", op.overflowed}},
          .flops = 2.0 * op.x.size()};
}

OpDescription describe_take(Device&, const FixedTake& op) {
  return {.reads = {{"x", op.x}, {"overflowed", op.overflowed}},
          .writes = {{"result", op.result}},
          .updates = {{"sums", op.sums, op.sums.size() / 2}},
          .flops = 1.0 * op.sums.size()};
}

const bool described = describe_ops<describe_add, describe_take>();

}  // namespace

FixedSum::FixedSum(Device& device, int64_t count, int64_t terms, int64_t wide)
    : sums_(zeros(device, 1, count + wide, DType::kI64)),
      overflowed_(zeros(device, 1, 1, DType::kI32)),
      count_(count),
      stale_(count),
      limit_(0x1p62f / kScale / terms) {}

void FixedSum::add(const Tensor& x) {
  expect_shape("fixed_sum: x", x, 1, count_, DType::kF32);
  add_at(0, x);
}

Tensor FixedSum::add_at(int64_t first, const Tensor& part) {
  expect_shape("fixed_sum: part", part, 1, part.cols(), DType::kF32);
  const int64_t wide = sums_.cols() - count_, end = first + part.cols();
  const bool holds_wide = end == count_ && part.cols() >= wide;
  expect(holds_wide || end <= count_ - wide, "fixed_sum: a part divides the wide elements");
  Tensor sums = sums_.col_range(first, part.cols() + (holds_wide ? wide : 0));
  dispatch(part.device(), FixedAdd{part, limit_, sums, overflowed_, stale_ > 0});
  stale_ -= part.cols();
  return sums;
}

void FixedSum::take(const Tensor& result, const Tensor& last) {
  expect_shape("fixed_sum: result", result, 1, count_, DType::kF32);
  expect_shape("fixed_sum: last", last, 1, count_, DType::kF32);
  expect(stale_ <= 0, "fixed_sum: nothing whole has been added");
  dispatch(result.device(), FixedTake{{last, limit_, sums_, overflowed_, false}, result});
  stale_ = count_;
  fill_zero(overflowed_);
}

}  // namespace dlm
