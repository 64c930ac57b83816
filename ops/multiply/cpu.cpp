#include "engine/cpu/rows.h"
#include "ops/multiply/multiply.h"

namespace dlm::DLM_SIMD {
namespace {

void multiply(Cpu& cpu, const Multiply& op) {
  cpu.for_rows(op.a.rows, op.a.cols, [&](int64_t n) {
    const Row a(op.a, n), b(op.b, n), y(op.y, n);
    for_lanes(op.a.cols,
              [&](int64_t c, int count) { y.store(c, count, a.load(c, count) * b.load(c, count)); });
  });
}

const bool registered = add_kernels<multiply>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
