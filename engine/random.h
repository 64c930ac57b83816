#pragma once

#include <cmath>
#include <cstdint>

#include "engine/view.h"

// Randomness is a function of (seed, purpose, step, example, row, element): Philox4x32-10 (Salmon et al.,
// 2011), keyed by the first two and counted by the rest. The words are the same on every device.
namespace dlm {

// These numbers decide what a seed means, so they never change.
enum class Purpose : uint32_t {
  kInit = 1,
  kShuffle = 2,
  kDropout = 3,
  kTime = 4,
  kGroupShift = 5,
  kSelfConditioning = 6,
  kLatentNoise = 7,
  kSamplerNoise = 8,
  kTokenDraw = 9,
  kCheck = 10,
  kMasking = 11,
  kEmbeddings = 12,
};

struct RandomBlock {
  uint32_t word[4];
};

constexpr int kPhiloxRounds = 10;
constexpr uint32_t kPhiloxMultiplier0 = 0xD2511F53, kPhiloxMultiplier1 = 0xCD9E8D57;
constexpr uint32_t kPhiloxKeyStep0 = 0x9E3779B9, kPhiloxKeyStep1 = 0xBB67AE85;

DLM_HOST_DEVICE inline RandomBlock philox(RandomBlock counter, uint32_t key0, uint32_t key1) {
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t first = uint64_t{kPhiloxMultiplier0} * counter.word[0];
    const uint64_t second = uint64_t{kPhiloxMultiplier1} * counter.word[2];
    counter = {{static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key0, static_cast<uint32_t>(second),
                static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key1, static_cast<uint32_t>(first)}};
    key0 += kPhiloxKeyStep0;
    key1 += kPhiloxKeyStep1;
  }
  return counter;
}

// Strictly between 0 and 1, and exact in fp32.
DLM_HOST_DEVICE inline float to_uniform(uint32_t word) {
  return (static_cast<float>(word >> 9) + 0.5f) * 0x1p-23f;
}

struct Stream {
  uint32_t key0 = 0, key1 = 0, step = 0;

  // Elements 4·index to 4·index + 3 of one row of one example.
  DLM_HOST_DEVICE RandomBlock block(uint32_t example, uint32_t row, uint32_t index) const {
    return philox({{index, row, example, step}}, key0, key1);
  }
  DLM_HOST_DEVICE uint32_t word(uint32_t example, uint32_t row = 0, uint32_t element = 0) const {
    return block(example, row, element / 4).word[element % 4];
  }
  DLM_HOST_DEVICE float uniform(uint32_t example, uint32_t row = 0, uint32_t element = 0) const {
    return to_uniform(word(example, row, element));
  }
  // From 0 to count - 1.
  int below(int count, uint32_t example, uint32_t row = 0) const {
    return static_cast<int>((uint64_t{word(example, row)} * count) >> 32);
  }
  // Box-Muller: words 2i and 2i + 1 give the radius and the angle of elements 2i (cosine) and 2i + 1 (sine).
  double normal(uint32_t example, uint32_t row, uint32_t element) const {
    const double radius = std::sqrt(-2 * std::log(double{uniform(example, row, element & ~1U)}));
    const double angle = 2 * M_PI * uniform(example, row, element | 1U);
    return radius * (element % 2 == 0 ? std::cos(angle) : std::sin(angle));
  }
};

// `site` tells apart several uses of one purpose, such as the layers' dropouts.
inline Stream random_stream(uint64_t seed, Purpose purpose, int64_t step = 0, uint32_t site = 0) {
  const RandomBlock key = philox({{static_cast<uint32_t>(purpose), site, 0, 0}}, static_cast<uint32_t>(seed),
                                 static_cast<uint32_t>(seed >> 32));
  return {key.word[0], key.word[1], static_cast<uint32_t>(step)};
}

// Where `index` goes in a random permutation of 0 to count - 1, with no table.
int64_t permute(int64_t index, int64_t count, const Stream& stream);

}  // namespace dlm
