#pragma once

#include "engine/cpu/simd_math.h"
#include "engine/random.h"

// The streams of engine/random.h, one block of four words in each lane.
namespace dlm::DLM_SIMD {

struct RandomBlocks {
  Words word[4];
};

DLM_INLINE RandomBlocks random_blocks(const Stream& stream, Words example, Words row, Words index) {
  Words a = index, b = row, c = example, d = Words{} + stream.step;
  Words key0 = Words{} + stream.key0, key1 = Words{} + stream.key1;
#pragma GCC unroll 2
  for (int round = 0; round < kPhiloxRounds; ++round) {
    Words first_high, first_low, second_high, second_low;
    multiply_wide(a, kPhiloxMultiplier0, first_high, first_low);
    multiply_wide(c, kPhiloxMultiplier1, second_high, second_low);
    a = second_high ^ b ^ key0;
    b = second_low;
    c = first_high ^ d ^ key1;
    d = first_low;
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return {{a, b, c, d}};
}

// kLanes consecutive blocks, from `first` on, of the row that ids[n] names.
DLM_INLINE RandomBlocks random_blocks(const Stream& stream, const In& ids, int64_t n, int64_t first) {
  const auto all = [](int64_t value) { return Words{} + static_cast<uint32_t>(value); };
  return random_blocks(stream, all(ids.integer(n, 0)), all(ids.integer(n, 1)),
                       all(first) + bits_as<Words>(lane_numbers()));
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
