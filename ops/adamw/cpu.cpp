#include "engine/cpu/rows.h"
#include "ops/adamw/adamw.h"

namespace dlm::DLM_SIMD {
namespace {

void sum_squares(Cpu& cpu, const SquaredNorm& op) {
  const Tensor partial(cpu, ceil_div(op.x.cols, kSpan), 1);
  for_spans(cpu, op.x.cols, [&](int64_t first, int64_t size) {
    const float* x = op.x.row<float>(0) + first;
    const auto add = [x](int64_t i, int count, Floats total) {
      return fma(load(x + i, count), load(x + i, count), total);
    };
    partial.view().put(first / kSpan, 0, sum_lanes(size, add));
  });
  cpu.parallel_for(1, [&](int64_t) {
    double total = 0;
    for (int64_t span = 0; span < partial.rows(); ++span) total += partial.view().get(span);
    op.total.put(0, 0, total);
  });
}

void step(Cpu& cpu, const AdamStep& op) {
  for_spans(cpu, op.gradient.cols, [&](int64_t start, int64_t size) {
    const AdamSettings s = op.settings;
    const float scale = clip_scale(op.squared_norm, s.clip);
    const auto from_start = [start](const View& buffer) { return buffer.row<float>(0) + start; };
    float *gradient = from_start(op.gradient), *values = from_start(op.state.values);
    float *firsts = from_start(op.state.first), *seconds = from_start(op.state.second);
    const Row ema(op.state.ema, 0, start), rounded(op.state.rounded, 0, start);
    for_lanes(size, [&](int64_t i, int count) {
      const Floats g = scale * load(gradient + i, count), old = load(values + i, count),
                   average = ema.load_or(0, i, count);
      const Floats first = s.beta1 * load(firsts + i, count) + (1 - s.beta1) * g;
      const Floats second = s.beta2 * load(seconds + i, count) + (1 - s.beta2) * g * g;
      const Floats moved =
          old - s.learning_rate * (s.first_correction * first / (sqrt(s.second_correction * second) + s.eps) +
                                   s.weight_decay * old);
      const Floats value = max(splat(-s.limit), min(splat(s.limit), moved));
      store(firsts + i, first, count);
      store(seconds + i, second, count);
      store(values + i, value, count);
      ema.store(i, count, average + (1 - s.ema_decay) * (value - average));
      rounded.store(i, count, value);
    });
  });
}

const bool registered = add_kernels<sum_squares, step>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
