#pragma once

#include "engine/cpu/rows.h"
#include "engine/cpu/simd_random.h"
#include "ops/residual_norm/residual_norm.h"

namespace dlm::DLM_SIMD {

// Calls body(c, count, dropped) for each vector of row n, where dropped(values) applies the mask there. The
// rows in `next` are fetched while the random words are made.
template <size_t kNext, class Body>
DLM_INLINE void for_masked_lanes(const DropoutMask& mask, int64_t n, int64_t cols, const Row (&next)[kNext],
                                 const Body& body) {
  constexpr int64_t kColumnsPerBlock = 8, kColumnsPerDraw = 128, kFloatsInLine = 16,
                    kSets = kColumnsPerDraw / kColumnsPerBlock / kLanes;
  const auto threshold = static_cast<int32_t>(mask.threshold);
  const Floats scale = splat(mask.scale);
  for (int64_t first = 0; first < cols; first += kColumnsPerDraw) {
    const int64_t width = std::min(kColumnsPerDraw, cols - first);
    for (int64_t c = first; c < first + width; c += kFloatsInLine) {
#pragma GCC unroll 4
      for (const Row& row : next) row.prefetch(c);
    }
    if (threshold == 0) {
      for_lanes(width, [&](int64_t c, int count) { body(first + c, count, [](Floats x) { return x; }); });
      continue;
    }
    auto sets = random_sets<kSets>(mask.stream, mask.ids, n, first / kColumnsPerBlock);
    // Their 16-bit halves then lie in the order of their columns.
#pragma GCC unroll 4
    for (RandomBlocks& set : sets) interleave(set.word);
    const auto* draws = reinterpret_cast<const char*>(sets.data());
    for_lanes(width, [&](int64_t c, int count) {
      const auto draw = bits_as<Words>(widen(load_lanes<Halves>(draws + 2 * c, kLanes))) >> 16;
      body(first + c, count,
           [&](Floats x) { return bits_as<Ints>(draw) >= threshold ? scale * x : Floats{}; });
    });
  }
}

}  // namespace dlm::DLM_SIMD
