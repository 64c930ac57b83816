#include "ops/fixed_sum/fixed_sum.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"

namespace dlm {
namespace {

OpDescription describe_add(Device&, const FixedAdd& op) {
  return {.reads = {{"x", op.x}},
          .updates = {{"sums", op.sums}, {"overflowed", op.overflowed}},
          .flops = 2.0 * op.x.size()};
}

OpDescription describe_take(Device&, const FixedTake& op) {
  return {.reads = {{"overflowed", op.overflowed}},
          .writes = {{"result", op.result}},
          .updates = {{"sums", op.sums}},
          .flops = 1.0 * op.sums.size()};
}

const bool described = describe_ops<describe_add, describe_take>();

}  // namespace

FixedSum::FixedSum(Device& device, int64_t count, int64_t terms, int64_t wide)
    : sums_(zeros(device, 1, count + wide, DType::kI64)),
      overflowed_(zeros(device, 1, 1, DType::kI32)),
      count_(count),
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
  dispatch(part.device(), FixedAdd{part, limit_, sums, overflowed_});
  return sums;
}

void FixedSum::take(const Tensor& result) {
  expect_shape("fixed_sum: result", result, 1, count_, DType::kF32);
  dispatch(result.device(), FixedTake{sums_, overflowed_, result});
  fill_zero(overflowed_);
}

}  // namespace dlm
