#include "engine/cpu/rows.h"
#include "ops/modulate/modulate.h"

namespace dlm::DLM_SIMD {
namespace {

void forward(Cpu& cpu, const ModulateForward& op) {
  cpu.for_rows(op.x.rows, op.x.cols, [&](int64_t n) {
    const int32_t j = op.which.integer(n);
    const Row x(op.x, n), scale(op.scale, j), shift(op.shift, j), base(op.base, n), y(op.y, n);
    for_lanes(op.x.cols, [&](int64_t c, int count) {
      y.store(c, count,
              fma(x.load(c, count), op.offset + scale.load(c, count),
                  shift.load_or(0, c, count) + base.load_or(0, c, count)));
    });
  });
}

const bool registered = add_kernels<forward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
