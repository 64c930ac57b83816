#include "ops/loss/loss.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

OpDescription describe_sum(Device&, const WeightedSum& op) {
  return {.reads = {{"values", op.values}, {"weights", op.weights}},
          .updates = {{"total", op.total}},
          .flops = 2.0 * op.values.size(),
          .equation = "total += Σ weights·values",
          .place = "loss"};
}

const bool described = describe_ops<describe_sum>();

}  // namespace

void add_loss(const Tensor& total, const Tensor& values, const Tensor& weights) {
  expect_shape("add_loss: total", total, 1, 1, DType::kF32);
  expect_shape("add_loss: values", values, weights.rows(), 1, DType::kF32);
  expect_shape("add_loss: weights", weights, values.rows(), 1, DType::kF32);
  dispatch(total.device(), WeightedSum{values, weights, total});
  if (Tape::wants(values)) {
    Tape::record([weights, dvalues = values.gradient()] {
      dispatch(weights.device(), Copy{weights, 1, dvalues.accumulate()});
    });
  }
}

}  // namespace dlm
