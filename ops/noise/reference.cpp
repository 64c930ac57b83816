#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/noise/noise.h"

namespace dlm {
namespace {

template <class Op>
double epsilon(const Op& op, int64_t n, int64_t d) {
  return op.stream.normal(op.ids.integer(n, 0), op.ids.integer(n, 1), d);
}

void forward(Reference&, const NoiseForward& op) {
  for (int64_t n = 0; n < op.e.rows; ++n) {
    const NoiseLevel<double> level(at(op.gamma, n));
    for (int64_t d = 0; d < op.e.cols; ++d)
      at(op.z, n, d) = level.alpha * at(op.e, n, d) + level.sigma * epsilon(op, n, d);
  }
}

void backward(Reference&, const NoiseBackward& op) {
  begin_sums({op.de, op.dgamma});
  for (int64_t n = 0; n < op.e.rows; ++n) {
    const NoiseLevel<double> level(at(op.gamma, n));
    for (int64_t d = 0; d < op.e.cols; ++d) {
      add_to(op.de, n, d, level.alpha * at(op.dz, n, d));
      add_to(
          op.dgamma, n, 0,
          at(op.dz, n, d) *
              (level.sigma * level.alpha2 * epsilon(op, n, d) - level.alpha * level.sigma2 * at(op.e, n, d)) /
              2);
    }
  }
}

Case shaped(int64_t rows, int64_t cols, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor e = t.input("e", rows, cols, DType::kF32);
    t.output("z", add_noise(e, t.input("gamma", rows, 1, DType::kF32, {-14, 8}), Trial::stream(),
                            t.row_ids(rows)));
  };
  return {concat(rows, "x", cols), run, large};
}

void fixed_levels(Trial& t) {
  const Tensor e = t.input("e", 6, 16, DType::kF32);
  t.output("z", add_noise(e, t.constant(6, 1, DType::kF32), Trial::stream(), t.row_ids(6)));
}

std::vector<Case> cases() {
  return {shaped(1, 1),           shaped(9, 7),    shaped(300, 16),
          shaped(5, 211),         shaped(2, 2100), {"constant gamma", fixed_levels},
          shaped(16384, 16, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 16384), cols = sizes.count("cols", 16);
  return shaped(rows, cols);
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"noise", cases, false, sized});

}  // namespace
}  // namespace dlm
