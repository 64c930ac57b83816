#include "ops/dropout/cpu_mask.h"

namespace dlm::DLM_SIMD {
namespace {

void drop(Cpu& cpu, const Dropout& op) {
  cpu.for_rows(op.x.rows, 2 * op.x.cols, [&](int64_t n) {
    const Row x(op.x, n), base(op.base, n), y(op.y, n);
    const Row next[] = {row_after(op.x, n), row_after(op.y, n), row_after(op.base ? op.base : op.x, n)};
    if (base) {
      for_masked_lanes(op, n, op.x.cols, next, [&](int64_t c, int count, const auto& dropped) {
        y.store(c, count, base.load(c, count) + dropped(x.load(c, count)));
      });
    } else {
      for_masked_lanes(op, n, op.x.cols, next, [&](int64_t c, int count, const auto& dropped) {
        y.store(c, count, dropped(x.load(c, count)));
      });
    }
  });
}

const bool registered = add_kernels<drop>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
