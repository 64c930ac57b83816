#include "ops/bound/bound.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const BoundForward& op) {
  return {
      .reads = {{"e", op.e}, {"estimate", op.estimate}, {"snr_slope", op.snr_slope}, {"ends", op.ends}},
      .writes = {{"diffusion", op.diffusion}, {"prior", op.prior}},
      .flops = 3.0 * op.e.size(),
      .equation = "diffusion = -SNR'·|e - estimate|² / 2 (Clock's Eq. 23; at SNR' = -2/d, Smoothie's Eq. 8)",
      .place = "loss"};
}

OpDescription describe_backward(Device&, const BoundBackward& op) {
  return {.reads = {{"e", op.e},
                    {"estimate", op.estimate},
                    {"snr_slope", op.snr_slope},
                    {"ends", op.ends},
                    {"ddiffusion", op.ddiffusion},
                    {"dprior", op.dprior}},
          .writes = {{"de", op.de},
                     {"destimate", op.destimate},
                     {"dsnr_slope", op.dsnr_slope},
                     {"dends", op.dends}},
          .flops = 5.0 * op.e.size(),
          .equation = "destimate += SNR'·(e - estimate)·ddiffusion, de -= the same",
          .place = "loss"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

BoundTerms bound_terms(const Tensor& e, const Tensor& estimate, const Tensor& snr_slope, const Tensor& ends) {
  expect_shape("bound_terms: e", e, estimate.rows(), estimate.cols(), DType::kF32);
  expect_shape("bound_terms: snr_slope", snr_slope, e.rows(), 1, DType::kF32);
  expect_shape("bound_terms: ends", ends, 1, 2, DType::kF32);
  BoundTerms terms{empty_like(snr_slope), empty_like(snr_slope)};
  dispatch(e.device(), BoundForward{e, estimate, snr_slope, ends, terms.diffusion, terms.prior});
  if (Tape::wants(e, estimate, snr_slope, ends)) {
    Tape::record([e, estimate, snr_slope, ends, diffusion = terms.diffusion.track(),
                  prior = terms.prior.track()] {
      dispatch(e.device(), BoundBackward{diffusion.take(), prior.take(), e, estimate, snr_slope, ends,
                                         e.gradient().accumulate(), estimate.gradient().accumulate(),
                                         snr_slope.gradient().accumulate(), ends.gradient().accumulate()});
    });
  }
  return terms;
}

Tensor mean_squared_error(const Tensor& target, const Tensor& estimate) {
  Device& device = target.device();
  const Tensor slope = upload(device, std::vector<float>(target.rows(), -2.f / target.cols()));
  return bound_terms(target, estimate, slope, zeros(device, 1, 2)).diffusion;
}

}  // namespace dlm
