#include "engine/reference.h"

#include <algorithm>

#include "ops/adamw/adamw.h"
#include "ops/check/cases.h"

namespace dlm {
namespace {

void sum_squares(Reference&, const SquaredNorm& op) {
  at(op.total, 0) = 0;
  for (int64_t i = 0; i < op.x.cols; ++i) at(op.total, 0) += at(op.x, 0, i) * at(op.x, 0, i);
}

void step(Reference&, const AdamStep& op) {
  const AdamSettings& s = op.settings;
  const double scale = s.clip > 0 ? std::min(1.0, s.clip / std::sqrt(at(op.squared_norm, 0))) : 1;
  for (int64_t i = 0; i < op.gradient.cols; ++i) {
    const double g = scale * at(op.gradient, 0, i);
    const double first = at(op.state.first, 0, i) = s.beta1 * at(op.state.first, 0, i) + (1 - s.beta1) * g;
    const double second = at(op.state.second, 0, i) =
        s.beta2 * at(op.state.second, 0, i) + (1 - s.beta2) * g * g;
    double& value = at(op.state.values, 0, i);
    value -=
        s.learning_rate * (s.first_correction * first / (std::sqrt(s.second_correction * second) + s.eps) +
                           s.weight_decay * value);
    value = std::clamp<double>(value, -s.limit, s.limit);
    if (op.state.ema) at(op.state.ema, 0, i) += (1 - s.ema_decay) * (value - at(op.state.ema, 0, i));
    if (op.state.rounded) at(op.state.rounded, 0, i) = value;
  }
}

Case shaped(int64_t count, float clip, bool large = false) {
  const auto run = [=](Trial& t) {
    const auto buffer = [&](Range range) { return t.constant(1, count, DType::kF32, range); };
    const Tensor gradient = buffer({}), norm(t.device(), 1, 1);
    const AdamBuffers<Tensor> state{
        buffer({}), buffer({-0.1f, 0.1f}), buffer({0.01f, 0.1f}), clip > 0 ? buffer({}) : Tensor(),
        t.compute() == DType::kBf16 ? Tensor(t.device(), 1, count, t.compute()) : Tensor()};
    squared_norm(gradient, norm);
    adamw_step(state, gradient, norm,
               {0.5f, 0.8f, 0.9f, 1e-2f, 0.1f, 1.5f, 2.5f, clip, 0.75f, clip > 0 ? 0.8f : INFINITY});
    t.output("squared_norm", norm);
    t.output("values", state.values);
    t.output("first", state.first);
    t.output("second", state.second);
    if (state.ema) t.output("ema", state.ema);
    if (state.rounded) t.output("rounded", state.rounded);
  };
  return {concat(count, " values", clip > 0 ? ", clipped" : ", no average"), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 10), shaped(37, 0), shaped(259, 4), shaped(40001, 50), shaped(1 << 23, 1, true)};
}

Case sized(Sizes& sizes) { return shaped(sizes.count("count", 1 << 23, 1, 1 << 30), 1); }

const bool registered =
    add_kernels<sum_squares, step>(Reference::kKernels) && add_cases({"adamw", cases, true, sized});

}  // namespace
}  // namespace dlm
