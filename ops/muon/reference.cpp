#include "engine/reference.h"

#include <algorithm>

#include "ops/check/cases.h"
#include "ops/muon/muon.h"

namespace dlm {
namespace {

void momentum(Reference&, const MuonMomentum& op) {
  const double scale = op.clip > 0 ? std::min(1.0, op.clip / std::sqrt(at(op.squared_norm, 0))) : 1;
  for (int64_t i = 0; i < op.u.cols; ++i) {
    const double g = scale * at(op.gradient, 0, i);
    at(op.first, 0, i) = op.beta * at(op.first, 0, i) + (1 - op.beta) * g;
    at(op.u, 0, i) = op.beta * at(op.first, 0, i) + (1 - op.beta) * g;
  }
}

void normalise(Reference&, const MuonNormalise& op) {
  const double norm = std::max<double>(std::sqrt(at(op.squared_norm, 0)), MuonNormalise::kLeastNorm);
  for (int64_t i = 0; i < op.u.cols; ++i) at(op.x, 0, i) = at(op.u, 0, i) / norm;
}

void update(Reference&, const MuonUpdate& op) {
  for (int64_t i = 0; i < op.x.cols; ++i) {
    double& value = at(op.values, 0, i);
    value -= op.rate * at(op.x, 0, i) + op.shrink * value;
    if (op.ema) at(op.ema, 0, i) += (1 - op.ema_decay) * (value - at(op.ema, 0, i));
    if (op.rounded) at(op.rounded, 0, i) = value;
  }
}

// With a `spread` of 0 there is neither a gradient nor momentum, as behind a gate that starts closed.
Case shaped(int64_t rows, int64_t cols, float clip, float spread = 1, bool large = false, int count = 1) {
  const auto run = [=](Trial& t) {
    const auto buffer = [&](float most) { return t.constant(rows, cols, DType::kF32, {-most, most}); };
    const Tensor norm = t.constant(1, 1, DType::kF32, {50, 60});
    std::vector<MuonMatrix> matrices(count);
    for (auto& [state, gradient] : matrices) {
      gradient = buffer(spread);
      state = {buffer(1),
               buffer(spread / 10),
               {},
               clip > 0 ? buffer(1) : Tensor(),
               t.compute() == DType::kBf16 ? Tensor(t.device(), rows, cols, t.compute()) : Tensor()};
    }
    muon_step(matrices, norm,
              {.learning_rate = 0.2f, .beta1 = 0.8f, .weight_decay = 0.5f, .clip = clip, .ema_decay = 0.75f});
    for (const auto& [state, gradient] : matrices) {
      t.output("values", state.values);
      t.output("first", state.first);
      if (state.ema) t.output("ema", state.ema);
      if (state.rounded) t.output("rounded", state.rounded);
    }
  };
  return {concat(count, " of ", rows, "x", cols, clip > 0 ? ", clipped" : ", no average",
                 spread > 0 ? "" : ", zero"),
          run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, 10),
          shaped(5, 7, 0, 0),
          shaped(21, 37, 0),
          shaped(33, 33, 4),
          shaped(130, 40, 2, 1, false, 3),
          shaped(1024, 256, 1, 1, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 3072), cols = sizes.count("cols", 768);
  return shaped(rows, cols, 1);
}

const bool registered =
    add_kernels<momentum, normalise, update>(Reference::kKernels) && add_cases({"muon", cases, true, sized});

}  // namespace
}  // namespace dlm
