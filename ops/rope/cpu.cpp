#include "engine/cpu/rows.h"
#include "ops/rope/rope.h"

namespace dlm::DLM_SIMD {
namespace {

void rotate(Cpu& cpu, const Rope& op) {
  const int64_t half = op.table.cols / 2, cols = op.x.cols;
  cpu.for_rows(op.x.rows, cols, [&](int64_t n) {
    const float* angles = op.table.row<float>(op.positions.integer(n));
    const float direction = op.direction;
    for (int64_t head = 0; head < cols; head += 2 * half) {
      const Row x(op.x, n, head);
      for_lanes(half, [&](int64_t i, int count) {
        const Floats cosine = load(angles + i, count), sine = direction * load(angles + half + i, count);
        const Floats a = x.load(i, count), b = x.load(half + i, count);
        x.store(i, count, fma(a, cosine, -b * sine));
        x.store(half + i, count, fma(a, sine, b * cosine));
      });
    }
  });
}

const bool registered = add_kernels<rotate>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
