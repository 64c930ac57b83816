#include "ops/schedule/schedule.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const ScheduleForward& op) {
  return {.reads = {{"u", op.u}, {"ends", op.ends}, {"shape", op.shape}},
          .writes = {{"gamma", op.gamma}, {"snr_slope", op.snr_slope}},
          .flops = 12.0 * op.u.rows * op.shape.cols,
          .equation = "γ = γ0 + (γ1 - γ0)·g(u), SNR' = -γ'·exp(-γ) (Clock's Appendix B)"};
}

OpDescription describe_backward(Device&, const ScheduleBackward& op) {
  return {.reads = {{"u", op.u},
                    {"ends", op.ends},
                    {"shape", op.shape},
                    {"dgamma", op.dgamma},
                    {"dsnr_slope", op.dsnr_slope},
                    {"losses", op.losses}},
          .writes = {{"dends", op.dends}, {"dshape", op.dshape}},
          .flops = 30.0 * op.u.rows * op.shape.cols,
          .equation = "dends from the loss, dshape from its square"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

void NoiseLevels::lower_variance_of(const Tensor& losses) const {
  expect_shape("schedule: losses", losses, gamma.rows(), 1, DType::kF32);
  *squared_losses = losses.detached();
}

NoiseLevels noise_schedule(const Tensor& u, const Tensor& ends, const Tensor& shape) {
  expect_shape("schedule: u", u, u.rows(), 1, DType::kF32);
  expect_shape("schedule: ends", ends, 1, 2, DType::kF32);
  expect_shape("schedule: shape", shape, 3, ScheduleCurve::kUnits, DType::kF32);
  NoiseLevels levels{empty_like(u), empty_like(u), std::make_shared<Tensor>()};
  dispatch(u.device(), ScheduleForward{u, ends, shape, levels.gamma, levels.snr_slope});
  if (Tape::wants(ends, shape)) {
    Tape::record([u, ends, shape, losses = levels.squared_losses, gamma = levels.gamma.track(),
                  slope = levels.snr_slope.track()] {
      dispatch(u.device(), ScheduleBackward{gamma.take(), slope.take(), u, ends, shape, *losses,
                                            ends.gradient().accumulate(), shape.gradient().accumulate()});
    });
  }
  return levels;
}

}  // namespace dlm
