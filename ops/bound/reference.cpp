#include "engine/reference.h"

#include "ops/bound/bound.h"
#include "ops/check/cases.h"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

void forward(Reference&, const BoundForward& op) {
  const NoiseLevel<double> last(at(op.ends, 0, 1));
  for (int64_t n = 0; n < op.e.rows; ++n) {
    double squares = 0;
    for (int64_t d = 0; d < op.e.cols; ++d) squares += std::pow(at(op.e, n, d) - at(op.estimate, n, d), 2);
    at(op.diffusion, n) = -at(op.snr_slope, n) * squares / 2;
    at(op.prior, n) = (last.alpha2 + op.e.cols * (last.sigma2 - 1 - std::log(last.sigma2))) / 2;
  }
}

void backward(Reference&, const BoundBackward& op) {
  begin_sums({op.de, op.destimate, op.dsnr_slope, op.dends});
  const NoiseLevel<double> last(at(op.ends, 0, 1));
  for (int64_t n = 0; n < op.e.rows; ++n) {
    for (int64_t d = 0; d < op.e.cols; ++d) {
      const double error = at(op.e, n, d) - at(op.estimate, n, d), scaled = at(op.ddiffusion, n) * error;
      add_to(op.de, n, d, -at(op.snr_slope, n) * scaled);
      add_to(op.destimate, n, d, at(op.snr_slope, n) * scaled);
      add_to(op.dsnr_slope, n, 0, -error * scaled / 2);
    }
    add_to(op.dends, 0, 1, -last.alpha2 * (last.sigma2 + op.e.cols * last.alpha2) / 2 * at(op.dprior, n));
  }
}

Case shaped(int64_t rows, int64_t cols, Range gammas, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor e = t.input("e", rows, cols, DType::kF32),
                 estimate = t.input("estimate", rows, cols, DType::kF32);
    const Tensor snr_slope = t.input("snr_slope", rows, 1, DType::kF32, {-5, 0});
    const BoundTerms terms = bound_terms(e, estimate, snr_slope, t.input("ends", 1, 2, DType::kF32, gammas));
    t.output("diffusion", terms.diffusion);
    t.output("prior", terms.prior);
  };
  return {concat(rows, "x", cols), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, {}), shaped(9, 21, {3, 6}), shaped(700, 16, {}), shaped(2, 2100, {}),
          shaped(16384, 16, {}, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 16384), cols = sizes.count("cols", 16);
  return shaped(rows, cols, {});
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"bound_terms", cases, false, sized});

}  // namespace
}  // namespace dlm
