#include "engine/cpu/rows.h"
#include "engine/cpu/simd_random.h"
#include "ops/dropout/dropout.h"

namespace dlm::DLM_SIMD {
namespace {

constexpr int64_t kColumnsPerBlock = 8, kColumnsPerDraw = 128, kFloatsInLine = 16,
                  kSets = kColumnsPerDraw / kColumnsPerBlock / kLanes;

void drop(Cpu& cpu, const Dropout& op) {
  cpu.for_rows(op.x.rows, 2 * op.x.cols, [&](int64_t n) {
    const auto threshold = static_cast<int32_t>(op.threshold);
    const Floats scale = splat(op.scale);
    const Row x(op.x, n), base(op.base, n), y(op.y, n);
    const Row next[] = {row_after(op.x, n), row_after(op.y, n), row_after(op.base ? op.base : op.x, n)};
    for (int64_t first = 0, cols = op.x.cols; first < cols; first += kColumnsPerDraw) {
      const int64_t width = std::min(kColumnsPerDraw, cols - first);
      for (int64_t c = first; c < first + width; c += kFloatsInLine) {
#pragma GCC unroll 3
        for (const Row& row : next) row.prefetch(c);
      }
      auto sets = random_sets<kSets>(op.stream, op.ids, n, first / kColumnsPerBlock);
      // Their 16-bit halves then lie in the order of their columns.
#pragma GCC unroll 4
      for (RandomBlocks& set : sets) interleave(set.word);
      const auto* draws = reinterpret_cast<const char*>(sets.data());
      const auto kept = [&](int64_t c, int count) {
        const auto draw = bits_as<Words>(widen(load_lanes<Halves>(draws + 2 * c, kLanes))) >> 16;
        return bits_as<Ints>(draw) >= threshold ? scale * x.load(first + c, count) : Floats{};
      };
      if (base) {
        for_lanes(width, [&](int64_t c, int count) {
          y.store(first + c, count, base.load(first + c, count) + kept(c, count));
        });
      } else {
        for_lanes(width, [&](int64_t c, int count) { y.store(first + c, count, kept(c, count)); });
      }
    }
  });
}

const bool registered = add_kernels<drop>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
