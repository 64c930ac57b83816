#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/latent/latent.h"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

void forward(Reference&, const LatentForward& op) {
  const int64_t half = op.level.cols / 2;
  for (int64_t n = 0; n < op.z.rows; ++n) {
    const NoiseLevel<double> level(at(op.gamma, n));
    for (int64_t d = 0; d < op.z.cols; ++d) {
      at(op.scaled, n, d) = at(op.z, n, d) / std::sqrt(level.alpha2 / op.z.cols + level.sigma2);
      at(op.query, n, d) = at(op.z, n, d) * op.prior_weight * level.alpha / level.sigma2;
    }
    for (int64_t k = 0; k < half; ++k) {
      at(op.level, n, k) = std::cos(level_frequency(k, half) * at(op.gamma, n));
      at(op.level, n, half + k) = std::sin(level_frequency(k, half) * at(op.gamma, n));
    }
  }
}

void backward(Reference&, const LatentBackward& op) {
  begin_sums({op.dz, op.dgamma});
  const int64_t half = op.dlevel.cols / 2;
  for (int64_t n = 0; n < op.z.rows; ++n) {
    const NoiseLevel<double> level(at(op.gamma, n));
    const double s = 1 / std::sqrt(level.alpha2 / op.z.cols + level.sigma2),
                 p = op.prior_weight * level.alpha / level.sigma2;
    const double s_slope = -s * s * s * level.alpha2 * level.sigma2 * (1 - 1.0 / op.z.cols) / 2;
    const double p_slope = -p * (level.alpha2 + level.sigma2 / 2);
    for (int64_t d = 0; d < op.z.cols; ++d) {
      add_to(op.dz, n, d, s * at(op.dscaled, n, d) + p * at(op.dquery, n, d));
      add_to(op.dgamma, n, 0,
             (s_slope * at(op.dscaled, n, d) + p_slope * at(op.dquery, n, d)) * at(op.z, n, d));
    }
    for (int64_t k = 0; k < half; ++k) {
      const double frequency = level_frequency(k, half), angle = frequency * at(op.gamma, n);
      add_to(
          op.dgamma, n, 0,
          frequency * (at(op.dlevel, n, half + k) * std::cos(angle) - at(op.dlevel, n, k) * std::sin(angle)));
    }
  }
}

Case shaped(int64_t rows, int64_t cols, int64_t features, Range gammas, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor z = t.input("z", rows, cols, DType::kF32);
    const LatentInputs inputs =
        latent_inputs(z, t.input("gamma", rows, 1, DType::kF32, gammas), features, 0.7f, t.compute());
    t.output("scaled", inputs.scaled);
    t.output("level", inputs.level);
    t.output("query", inputs.query);
  };
  return {concat(rows, "x", cols, ", ", features, " features"), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, 2, {}), shaped(9, 5, 38, {-14, 8}), shaped(200, 16, 32, {-2, 6}),
          shaped(2, 2100, 6, {}), shaped(16384, 16, 256, {-3, 6}, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 16384), cols = sizes.count("cols", 16);
  return shaped(rows, cols, sizes.count("features", 256), {-3, 6});
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"latent_inputs", cases, true, sized});

}  // namespace
}  // namespace dlm
