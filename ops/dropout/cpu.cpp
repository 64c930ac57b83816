#include "engine/cpu/rows.h"
#include "engine/cpu/simd_random.h"
#include "ops/dropout/dropout.h"

namespace dlm::DLM_SIMD {
namespace {

constexpr int64_t kColumnsPerBlock = 8, kColumnsPerDraw = kColumnsPerBlock * kLanes;

void drop(Cpu& cpu, const Dropout& op) {
  cpu.for_rows(op.x.rows, 2 * op.x.cols, [&](int64_t n) {
    const auto threshold = static_cast<int32_t>(op.threshold);
    const Floats scale = splat(op.scale);
    const Row x(op.x, n), base(op.base, n), y(op.y, n);
    for (int64_t first = 0, cols = op.x.cols; first < cols; first += kColumnsPerDraw) {
      RandomBlocks blocks = random_blocks(op.stream, op.ids, n, first / kColumnsPerBlock);
      interleave(blocks.word);  // its 16-bit halves now lie in the order of their columns
      const auto* draws = reinterpret_cast<const char*>(&blocks);
      for_lanes(std::min(kColumnsPerDraw, cols - first), [&](int64_t c, int count) {
        const auto draw = bits_as<Words>(widen(load_lanes<Halves>(draws + 2 * c, kLanes))) >> 16;
        const Floats kept = bits_as<Ints>(draw) >= threshold ? scale * x.load(first + c, count) : Floats{};
        y.store(first + c, count, base.load_or(0, first + c, count) + kept);
      });
    }
  });
}

const bool registered = add_kernels<drop>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
