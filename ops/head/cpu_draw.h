#pragma once

#include "engine/cpu/simd_random.h"
#include "ops/head/head.h"

namespace dlm::DLM_SIMD {

// A row's draw is the token with the best score, logit - T·log(-log u). Of equal ones it is the first.
struct BestToken {
  static constexpr int kBlock = 4 * kLanes;  // tokens that get their noise together

  float score = -INFINITY;
  int32_t token = 0;

  // The logits of row n from the token `first` on, a multiple of kBlock. They are padded to whole vectors.
  void consider(const DrawRule<In>& draw, int64_t n, const float* logits, int32_t first, int64_t tokens) {
    Floats best = splat(-INFINITY);
    Ints chosen{};
    RandomBlocks random{};
    for (int32_t c = 0; c < tokens; c += kLanes) {
      Floats scores = load(logits + c);
      if (draw.temperature > 0) {
        if (c % kBlock == 0) {
          random = random_blocks(draw.stream, draw.ids, n, (first + c) / 4);
          interleave(random.word);
        }
        scores -= draw.temperature * log(-log(to_uniforms(random.word[c / kLanes % 4])));
      }
      chosen = scores > best ? lane_numbers() + (first + c) : chosen;
      best = max(scores, best);
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (best[lane] > score || (best[lane] == score && chosen[lane] < token))
        *this = {best[lane], chosen[lane]};
    }
  }
};

}  // namespace dlm::DLM_SIMD
