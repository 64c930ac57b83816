#pragma once

#include <array>

#include "engine/cpu/simd_math.h"
#include "engine/random.h"

// The streams of engine/random.h, one block of four words in each lane.
namespace dlm::DLM_SIMD {

struct RandomBlocks {
  Words word[4];
};

// Turns counters into random words. A round waits for the one before, so two sets take little longer than
// one.
template <size_t kSets>
DLM_INLINE void scramble(const Stream& stream, std::array<RandomBlocks, kSets>& sets) {
  Words key0 = Words{} + stream.key0, key1 = Words{} + stream.key1;
#pragma GCC unroll 2
  for (int round = 0; round < kPhiloxRounds; ++round) {
#pragma GCC unroll 2
    for (RandomBlocks& set : sets) {
      const auto [a, b, c, d] = set.word;
      Words first_high, first_low, second_high, second_low;
      multiply_wide(a, kPhiloxMultiplier0, first_high, first_low);
      multiply_wide(c, kPhiloxMultiplier1, second_high, second_low);
      set = {{second_high ^ b ^ key0, second_low, first_high ^ d ^ key1, first_low}};
    }
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
}

// kSets·kLanes consecutive blocks, from `first` on, of the row that ids[n] names.
template <size_t kSets>
DLM_INLINE std::array<RandomBlocks, kSets> random_sets(const Stream& stream, const In& ids, int64_t n,
                                                       int64_t first) {
  const auto all = [](int64_t value) { return Words{} + static_cast<uint32_t>(value); };
  std::array<RandomBlocks, kSets> sets;
#pragma GCC unroll 2
  for (RandomBlocks& set : sets) {
    set = {{all(first) + bits_as<Words>(lane_numbers()), all(ids.integer(n, 1)), all(ids.integer(n, 0)),
            all(stream.step)}};
    first += kLanes;
  }
  scramble(stream, sets);
  return sets;
}

DLM_INLINE RandomBlocks random_blocks(const Stream& stream, const In& ids, int64_t n, int64_t first) {
  return random_sets<1>(stream, ids, n, first)[0];
}

DLM_INLINE Floats to_uniforms(Words words) {
  return (__builtin_convertvector(bits_as<Ints>(words >> 9), Floats) + 0.5f) * 0x1p-23f;
}

// The blocks' 4·kLanes standard normals, in the order of their elements.
DLM_INLINE void to_normals(const RandomBlocks& blocks, Floats (&normals)[4]) {
  for (int i = 0; i < 4; i += 2) {
    const Floats radius = sqrt(-2 * log(to_uniforms(blocks.word[i])));
    const Direction unit = direction(to_uniforms(blocks.word[i + 1]));
    normals[i] = radius * unit.cos;
    normals[i + 1] = radius * unit.sin;
  }
  interleave(normals);
}

}  // namespace dlm::DLM_SIMD
