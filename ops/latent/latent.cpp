#include "ops/latent/latent.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const LatentForward& op) {
  return {.reads = {{"z", op.z}, {"gamma", op.gamma}},
          .writes = {{"level", op.level}, {"scaled", op.scaled}, {"query", op.query}},
          .flops = 2.0 * op.z.size() + 1.5 * op.level.size(),
          .equation = "scaled = z / sqrt(α²/D + σ²), level = sinusoids(γ), query = z·α/σ² (Clock's Eq. 31)",
          .place = "input"};
}

OpDescription describe_backward(Device&, const LatentBackward& op) {
  return {.reads = {{"z", op.z},
                    {"gamma", op.gamma},
                    {"dlevel", op.dlevel},
                    {"dscaled", op.dscaled},
                    {"dquery", op.dquery}},
          .writes = {{"dz", op.dz}, {"dgamma", op.dgamma}},
          .flops = 7.0 * op.z.size() + 4.0 * op.dlevel.size(),
          .equation = "dz += dscaled / sqrt(α²/D + σ²) + dquery·α/σ², and dγ from all three",
          .place = "input"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

LatentInputs latent_inputs(const Tensor& z, const Tensor& gamma, int64_t features, float prior_weight,
                           DType dtype) {
  expect_shape("latent_inputs: z", z, z.rows(), z.cols(), DType::kF32);
  expect_shape("latent_inputs: gamma", gamma, z.rows(), 1, DType::kF32);
  expect(features % 2 == 0, "latent_inputs: the number of features must be even");
  Device& device = z.device();
  LatentInputs inputs{
      {device, z.rows(), z.cols(), dtype}, {device, z.rows(), features, dtype}, empty_like(z)};
  dispatch(device, LatentForward{z, gamma, prior_weight, inputs.scaled, inputs.level, inputs.query});
  if (Tape::wants(z, gamma)) {
    Tape::record([z, gamma, prior_weight, scaled = inputs.scaled.track(), level = inputs.level.track(),
                  query = inputs.query.track()] {
      dispatch(z.device(), LatentBackward{scaled.take(), level.take(), query.take(), z, gamma, prior_weight,
                                          z.gradient().accumulate(), gamma.gradient().accumulate()});
    });
  }
  return inputs;
}

}  // namespace dlm
