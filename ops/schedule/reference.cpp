#include "engine/reference.h"

#include <complex>

#include "ops/check/cases.h"
#include "ops/schedule/schedule.h"

namespace dlm {
namespace {

// The curve is written once, over complex numbers: Im f(x + ih) / h is f'(x) to rounding, for a tiny h.
using Number = std::complex<double>;
constexpr int kUnits = ScheduleCurve::kUnits;
constexpr double kImaginaryStep = 1e-30;

template <class Op>
std::vector<Number> parameters_of(const Op& op) {
  std::vector<Number> parameters{at(op.ends, 0, 0), at(op.ends, 0, 1)};
  for (int i = 0; i < ScheduleCurve::kShapeCount; ++i)
    parameters.emplace_back(at(op.shape, i / kUnits, i % kUnits));
  return parameters;
}

std::pair<Number, Number> network_and_slope(const std::vector<Number>& parameters, Number u) {
  Number value = u, slope = 1;
  for (int k = 0; k < kUnits; ++k) {
    const Number weight = std::exp(parameters[2 + k]), sharpness = std::exp(parameters[2 + kUnits + k]);
    const Number s =
        1.0 / (1.0 + std::exp(-sharpness * (u - (k + 0.5) / kUnits) - parameters[2 + 2 * kUnits + k]));
    value += weight * s;
    slope += weight * sharpness * s * (1.0 - s);
  }
  return {value, slope};
}

// Calls visit(n, γ, SNR') for each row.
template <class Visit>
void for_each_level(const std::vector<Number>& parameters, const In& u, const Visit& visit) {
  const Number bottom = network_and_slope(parameters, 0).first;
  const Number scale = (parameters[1] - parameters[0]) / (network_and_slope(parameters, 1).first - bottom);
  for (int64_t n = 0; n < u.rows; ++n) {
    const auto [value, slope] = network_and_slope(parameters, at(u, n));
    const Number gamma = parameters[0] + scale * (value - bottom);
    visit(n, gamma, -scale * slope * std::exp(-gamma));
  }
}

void forward(Reference&, const ScheduleForward& op) {
  for_each_level(parameters_of(op), op.u, [&](int64_t n, Number gamma, Number snr_slope) {
    at(op.gamma, n) = gamma.real();
    at(op.snr_slope, n) = snr_slope.real();
  });
}

// f'' / f', which is γ'' / γ'.
double relative_bend(const std::vector<Number>& parameters, double u) {
  const Number slope = network_and_slope(parameters, Number(u, kImaginaryStep)).second;
  return slope.imag() / kImaginaryStep / slope.real();
}

void backward(Reference&, const ScheduleBackward& op) {
  begin_sums({op.dends, op.dshape});
  for (int i = 0; i < ScheduleCurve::kGradientCount; ++i) {
    std::vector<Number> parameters = parameters_of(op);
    parameters[i] += Number(0, kImaginaryStep);
    for_each_level(parameters, op.u, [&](int64_t n, Number gamma, Number snr_slope) {
      const double part =
          (at(op.dgamma, n) * gamma.imag() + at(op.dsnr_slope, n) * snr_slope.imag()) / kImaginaryStep;
      if (i < 2) return add_to(op.dends, 0, i, part);
      if (!op.losses) return add_to(op.dshape, (i - 2) / kUnits, (i - 2) % kUnits, part);
      // To stay at its γ, the row's u moves by -δγ / γ'.
      const Number slope = -snr_slope * std::exp(gamma);
      const double change = (slope.imag() - relative_bend(parameters_of(op), at(op.u, n)) * gamma.imag()) /
                            slope.real() / kImaginaryStep;
      add_to(op.dshape, (i - 2) / kUnits, (i - 2) % kUnits,
             at(op.dsnr_slope, n) * snr_slope.real() * at(op.losses, n) * change);
    });
  }
}

Case shaped(int64_t rows, Range times, bool for_variance, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor ends = t.parameter("ends", 1, 2, DType::kF32, {-4, 6});
    const Tensor shape = t.parameter("shape", 3, kUnits, DType::kF32, {-2, 3});
    const NoiseLevels levels = noise_schedule(t.constant(rows, 1, DType::kF32, times), ends, shape);
    if (for_variance) levels.lower_variance_of(t.constant(rows, 1, DType::kF32, {0, 3}));
    t.output("gamma", levels.gamma);
    t.output("snr_slope", levels.snr_slope);
  };
  return {concat(rows, " times", for_variance ? ", for variance" : ""), run, large, !for_variance};
}

std::vector<Case> cases() {
  return {shaped(1, {0, 0}, false), shaped(2, {1, 1}, false), shaped(37, {0, 1}, false),
          shaped(270, {0, 1}, true), shaped(16384, {0, 1}, true, true)};
}

Case sized(Sizes& sizes) { return shaped(sizes.count("rows", 16384), {0, 1}, true); }

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"schedule", cases, false, sized});

}  // namespace
}  // namespace dlm
