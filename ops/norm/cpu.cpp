#include <cmath>

#include "engine/cpu/rows.h"
#include "ops/norm/norm.h"

namespace dlm::DLM_SIMD {
namespace {

// A run is read two or three times, but from memory only once.
void forward(Cpu& cpu, const NormForward& op) {
  const int64_t width = op.form.width, runs = op.x.cols / width;
  const float share = 1.f / width;
  cpu.for_rows(op.x.rows, op.x.cols, [&](int64_t row) {
    for (int64_t run = 0; run < runs; ++run) {
      const Row x(op.x, row, run * width), y(op.y, row, run * width), gain(op.gain, 0);
      const Row next_x = row_after(op.x, row, run * width), next_y = row_after(op.y, row, run * width);
      const auto add = [&](int64_t c, int count, Floats total) { return total + x.load(c, count); };
      const float mean = op.form.centred ? sum_lanes(width, add) * share : 0;
      const float squares = sum_lanes(width, [&](int64_t c, int count, Floats total) {
        const Floats centred = first_lanes(x.load(c, count) - mean, count);
        next_x.prefetch(c);
        return fma(centred, centred, total);
      });
      const float r = 1 / std::sqrt(squares * share + op.form.eps), scale = r * op.form.scale;
      for_lanes(width, [&](int64_t c, int count) {
        const Floats scaled = (x.load(c, count) - mean) * scale * gain.load_or(1, c, count);
        next_y.prefetch(c);
        y.store(c, count, scaled);
      });
      float* moments = op.moments.row<float>(row * runs + run);
      moments[0] = mean;
      moments[1] = r;
    }
  });
}

void backward(Cpu& cpu, const NormBackward& op) {
  const int64_t width = op.form.width, runs = op.x.cols / width;
  const float share = 1.f / width, scale = op.form.scale;
  const ColumnSums columns(cpu, op.x.rows, width, [&](int64_t row, float* sums) {
    for (int64_t run = 0; run < runs; ++run) {
      const Row x(op.x, row, run * width), dy(op.dy, row, run * width), dx(op.dx, row, run * width),
          gain(op.gain, 0);
      const float* moments = op.moments.row<float>(row * runs + run);
      const float mean = moments[0], r = moments[1];
      const Row next_x = row_after(op.x, row, run * width), next_dy = row_after(op.dy, row, run * width),
                next_dx = row_after(op.dx, row, run * width);
      Floats total_g{}, total_gn{};
      for_lanes(width, [&](int64_t c, int count) {
        const Floats n = (x.load(c, count) - mean) * r, scaled = scale * dy.load(c, count),
                     g = scaled * gain.load_or(1, c, count);
        total_g += g;
        total_gn = fma(g, n, total_gn);
        add_lanes(sums + c, scaled * n);
        next_dx.prefetch(c);
      });
      const float mean_g = op.form.centred ? sum(total_g) * share : 0, mean_gn = sum(total_gn) * share;
      for_lanes(width, [&](int64_t c, int count) {
        const Floats n = (x.load(c, count) - mean) * r,
                     g = scale * dy.load(c, count) * gain.load_or(1, c, count);
        next_x.prefetch(c);
        next_dy.prefetch(c);
        dx.store(c, count, r * (g - mean_g - n * mean_gn));
      });
    }
  });
  columns.store_into(op.dgain);
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
