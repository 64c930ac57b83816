#include <cmath>

#include "engine/cpu/rows.h"
#include "ops/norm/norm.h"

namespace dlm::DLM_SIMD {
namespace {

// A run is read two or three times, but from memory only once. A head's run is only a vector or two, so all
// that can be is done once for the row.
void forward(Cpu& cpu, const NormForward& op) {
  cpu.for_rows(op.x.rows, op.x.cols, [&](int64_t row) {
    const auto form = op.form;
    const int64_t width = form.width, cols = op.x.cols;
    const float share = 1.f / width;
    const Row x(op.x, row), y(op.y, row), gain(op.gain, 0);
    const Row next_x = row_after(op.x, row), next_y = row_after(op.y, row);
    float* moments = op.moments.row<float>(row * (cols / width));
    for (int64_t run = 0; run < cols; run += width, moments += 2) {
      const auto add = [&](int64_t c, int count, Floats total) { return total + x.load(run + c, count); };
      const float mean = form.centred ? sum_lanes(width, add) * share : 0;
      const float squares = sum_lanes(width, [&](int64_t c, int count, Floats total) {
        const Floats centred = first_lanes(x.load(run + c, count) - mean, count);
        next_x.prefetch(run + c);
        return fma(centred, centred, total);
      });
      const float r = 1 / std::sqrt(squares * share + form.eps), scale = r * form.scale;
      for_lanes(width, [&](int64_t c, int count) {
        const Floats scaled = (x.load(run + c, count) - mean) * scale * gain.load_or(1, c, count);
        next_y.prefetch(run + c);
        y.store(run + c, count, scaled);
      });
      moments[0] = mean;
      moments[1] = r;
    }
  });
}

void backward(Cpu& cpu, const NormBackward& op) {
  const ColumnSums columns(cpu, op.x.rows, op.form.width, [&](int64_t row, float* sums) {
    const auto form = op.form;
    const int64_t width = form.width, cols = op.x.cols;
    const float share = 1.f / width, scale = form.scale;
    const Row x(op.x, row), dy(op.dy, row), dx(op.dx, row), gain(op.gain, 0);
    const Row next_x = row_after(op.x, row), next_dy = row_after(op.dy, row), next_dx = row_after(op.dx, row);
    const float* moments = op.moments.row<float>(row * (cols / width));
    for (int64_t run = 0; run < cols; run += width, moments += 2) {
      const float mean = moments[0], r = moments[1];
      Floats total_g{}, total_gn{};
      for_lanes(width, [&](int64_t c, int count) {
        const Floats n = (x.load(run + c, count) - mean) * r, scaled = scale * dy.load(run + c, count),
                     g = scaled * gain.load_or(1, c, count);
        total_g += g;
        total_gn = fma(g, n, total_gn);
        add_lanes(sums + c, scaled * n);
        next_dx.prefetch(run + c);
      });
      const float mean_g = form.centred ? sum(total_g) * share : 0, mean_gn = sum(total_gn) * share;
      for_lanes(width, [&](int64_t c, int count) {
        const Floats n = (x.load(run + c, count) - mean) * r,
                     g = scale * dy.load(run + c, count) * gain.load_or(1, c, count);
        next_x.prefetch(run + c);
        next_dy.prefetch(run + c);
        dx.store(run + c, count, r * (g - mean_g - n * mean_gn));
      });
    }
  });
  columns.store_into(op.dgain);
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
