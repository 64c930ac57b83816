#include "engine/cpu/rows.h"
#include "ops/muon/muon.h"

namespace dlm::DLM_SIMD {
namespace {

void momentum(Cpu& cpu, const MuonMomentum& op) {
  for_spans(cpu, op.u.cols, [&](int64_t start, int64_t size) {
    const Row gradient(op.gradient, 0, start), firsts(op.first, 0, start), u(op.u, 0, start);
    const float share = (1 - op.beta) * clip_scale(op.squared_norm, op.clip);
    for_lanes(size, [&](int64_t i, int count) {
      const Floats fresh = share * gradient.load(i, count), first = op.beta * firsts.load(i, count) + fresh;
      firsts.store(i, count, first);
      u.store(i, count, op.beta * first + fresh);
    });
  });
}

void normalise(Cpu& cpu, const MuonNormalise& op) {
  for_spans(cpu, op.u.cols, [&](int64_t start, int64_t size) {
    const Row u(op.u, 0, start), x(op.x, 0, start);
    const float scale = op.scale();
    for_lanes(size, [&](int64_t i, int count) { x.store(i, count, scale * u.load(i, count)); });
  });
}

void update(Cpu& cpu, const MuonUpdate& op) {
  for_spans(cpu, op.x.cols, [&](int64_t start, int64_t size) {
    const Row x(op.x, 0, start), values(op.values, 0, start), ema(op.ema, 0, start),
        rounded(op.rounded, 0, start);
    for_lanes(size, [&](int64_t i, int count) {
      const Floats old = values.load(i, count), average = ema.load_or(0, i, count);
      const Floats value = old - (op.rate * x.load(i, count) + op.shrink * old);
      values.store(i, count, value);
      ema.store(i, count, average + (1 - op.ema_decay) * (value - average));
      rounded.store(i, count, value);
    });
  });
}

const bool registered = add_kernels<momentum, normalise, update>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
