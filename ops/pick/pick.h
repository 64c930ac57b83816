#pragma once

#include "ops/head/head.h"

namespace dlm {

constexpr float kForbidEnd = -2, kNever = -1e30f;

// The penalties change h, after its cap and before the prior:
//   a token in seen[first, last), where seen_ranges[n] = (first, last):  h / repetition, or h·repetition if h
//   < 0 the end token:  h + |h|·end_growth[n], or kNever if that is kForbidEnd
// Then the top_k largest logits are kept, and of those the fewest that hold top_p of softmax(logits / T),
// where T is the draw's temperature, or 1 if that is 0. Ties are kept together.
template <class Matrix>
struct FilterRule {
  Matrix seen, seen_ranges;  // int32 [M, 1] and [N, 2]. A range holds no token twice
  float repetition = 1;
  int32_t end = 0;
  Matrix end_growth;  // fp32 [N, 1]
  int32_t top_k = 0;  // 0: all
  float top_p = 1;
};
using Filters = FilterRule<Tensor>;

// `choose_tokens` behind filters. The token and the estimate come from what is kept; the confidence is the
// top probability before that cut. A cut needs a row's logits whole, so they are made for a few rows at a
// time. It fills `choice`, and has no backward.
void pick_tokens(const Logits& logits, const Draw& draw, const Filters& filters, const Choice& choice);

struct Pick {
  static constexpr const char* kName = "pick";
  InOut h;  // fp32 [N, V], before the cap. It ends as scratch
  float cap;
  In query, table;  // optional, with estimate
  FilterRule<In> filters;
  DrawRule<In> draw;
  Out token, confidence, estimate;

  DLM_HOST_DEVICE float repeated(float logit) const {
    return logit < 0 ? logit * filters.repetition : logit / filters.repetition;
  }
  DLM_HOST_DEVICE float ending(int64_t n, float logit) const {
    const float growth = filters.end_growth.get(n);
    return growth == kForbidEnd ? kNever : logit + std::abs(logit) * growth;
  }
  DLM_HOST_DEVICE float sharpness() const { return draw.temperature > 0 ? 1 / draw.temperature : 1; }
  DLM_HOST_DEVICE float score(int64_t n, int32_t v, float logit) const {
    if (draw.temperature == 0) return logit;
    const float u = draw.stream.uniform(draw.ids.integer(n, 0), draw.ids.integer(n, 1), v);
    return logit - draw.temperature * std::log(-std::log(u));
  }
};

// A float's place among all floats, as an unsigned number that rises with it, and the way back.
DLM_HOST_DEVICE inline uint32_t rank_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

DLM_HOST_DEVICE inline float of_rank(uint32_t rank) {
  const uint32_t bits = rank >> 31 != 0 ? rank & 0x7fffffff : ~rank;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

}  // namespace dlm
