#include "ops/noise/noise.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const NoiseForward& op) {
  return {.reads = {{"e", op.e}, {"gamma", op.gamma}, {"ids", op.ids}},
          .writes = {{"z", op.z}},
          .flops = 3.0 * op.e.size(),
          .equation = "z = α·e + σ·ε (Clock's Section 3.5)",
          .place = "corruption"};
}

OpDescription describe_backward(Device&, const NoiseBackward& op) {
  return {.reads = {{"e", op.e}, {"gamma", op.gamma}, {"dz", op.dz}, {"ids", op.ids}},
          .writes = {{"de", op.de}, {"dgamma", op.dgamma}},
          .flops = 6.0 * op.e.size(),
          .equation = "de += α·dz, dγ += Σ dz·(σ·α²·ε - α·σ²·e) / 2",
          .place = "corruption"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Tensor add_noise(const Tensor& e, const Tensor& gamma, const Stream& stream, const Tensor& ids) {
  expect_shape("add_noise: e", e, e.rows(), e.cols(), DType::kF32);
  expect_shape("add_noise: gamma", gamma, e.rows(), 1, DType::kF32);
  expect_shape("add_noise: ids", ids, e.rows(), 2, DType::kI32);
  Tensor z = empty_like(e);
  dispatch(e.device(), NoiseForward{e, gamma, ids, stream, z});
  if (Tape::wants(e, gamma)) {
    Tape::record([e, gamma, ids, stream, output = z.track()] {
      dispatch(e.device(), NoiseBackward{output.take(), e, gamma, ids, stream, e.gradient().accumulate(),
                                         gamma.gradient().accumulate()});
    });
  }
  return z;
}

}  // namespace dlm
