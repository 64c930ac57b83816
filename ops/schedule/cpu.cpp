#include "engine/cpu/rows.h"
#include "ops/schedule/schedule.h"

namespace dlm::DLM_SIMD {
namespace {

// A few dozen exponentials in double for each row: scalar code, in fixed chunks of rows.
constexpr int64_t kChunk = 64;

template <class Op>
ScheduleCurve curve_of(const Op& op) {
  return {op.ends.template row<float>(0), op.shape.template row<float>(0)};
}

void forward(Cpu& cpu, const ScheduleForward& op) {
  cpu.parallel_for(ceil_div(op.u.rows, kChunk), [&](int64_t chunk) {
    const ScheduleCurve curve = curve_of(op);
    for (int64_t n = chunk * kChunk; n < std::min(op.u.rows, (chunk + 1) * kChunk); ++n) {
      const ScheduleCurve::Point point = curve.at(op.u.get(n));
      op.gamma.put(n, 0, point.gamma);
      op.snr_slope.put(n, 0, point.snr_slope);
    }
  });
}

void backward(Cpu& cpu, const ScheduleBackward& op) {
  const Tensor partial(cpu, ceil_div(op.u.rows, kChunk), ScheduleCurve::kGradientCount, DType::kF64);
  cpu.parallel_for(partial.rows(), [&](int64_t chunk) {
    const ScheduleCurve curve = curve_of(op);
    ScheduleCurve::Sums sums;
    for (int64_t n = chunk * kChunk; n < std::min(op.u.rows, (chunk + 1) * kChunk); ++n) {
      curve.add_row(op.u.get(n), op.dgamma.get(n), op.dsnr_slope.get(n),
                    op.losses ? op.losses.row<float>(n) : nullptr, sums);
    }
    curve.finish(sums);
    std::copy_n(sums.gradient, partial.cols(), partial.view().row<double>(chunk));
  });
  cpu.parallel_for(1, [&](int64_t) {
    for (int i = 0; i < ScheduleCurve::kGradientCount; ++i) {
      double total = 0;
      for (int64_t chunk = 0; chunk < partial.rows(); ++chunk) total += partial.view().row<double>(chunk)[i];
      if (i < 2 && op.dends) op.dends.put(0, i, total);
      if (i >= 2 && op.dshape)
        op.dshape.put((i - 2) / ScheduleCurve::kUnits, (i - 2) % ScheduleCurve::kUnits, total);
    }
  });
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
