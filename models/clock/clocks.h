#pragma once

#include <algorithm>

#include "models/model.h"
#include "ops/attention/mask.h"

namespace dlm {

// When each position is denoised (Section 3.1, and Eq. 11 for the sliding clock). Token i of L, counted from
// 0 after the prompt, has the noise time
//   u_i(t) = clip01(r·t - φ(i)),  φ(i) = (delay(L - 1) - delay(i)) / S,  r = 1 + φ(0)
// and generation runs t from 1 to 0. The three clocks differ only in `delay`. The masked baselines lay their
// blocks out by the same rules.
class Clock {
 public:
  enum Kind { kSliding, kBlock, kFull };

  // A full clock is one block, as long as any text.
  Clock(Kind kind, int window, const TextShape& text)
      : kind_(kind),
        window_(kind == kFull ? text.context : window),
        context_(text.context),
        canvas_(kind == kFull && text.target_length > 0 ? text.target_length + 1 : text.context) {}
  static Kind kind_named(const std::string& name) {
    return name == "full" ? kFull : name == "block" ? kBlock : kSliding;
  }

  Kind kind() const { return kind_; }
  bool slides() const { return kind_ == kSliding; }
  int window() const { return window_; }  // S

  // How much later than the first token this one starts, in Sths of the time that a token takes.
  int delay(int token) const { return slides() ? token : token / window_ * window_; }
  double time(int token, int length, double t) const {
    const auto phase = [&](int i) { return static_cast<double>(delay(length - 1) - delay(i)) / window_; };
    return std::clamp((1 + phase(0)) * t - phase(token), 0.0, 1.0);
  }
  // With N updates a token, the call that gives this one its first.
  int64_t first_call(int token, int updates) const { return int64_t{delay(token)} * updates / window_; }

  // The most tokens that can follow a prompt.
  int room(int prompt) const { return std::min(canvas_, context_ - prompt); }
  // The end of the window, once so many tokens are committed.
  int reach(int prompt, int committed) const { return std::min(room(prompt), delay(committed) + window_); }

  // A sampler's window runs on past the end token, so in training a text's last group is filled with more of
  // them: a short group would give the end away. The first group lacks `shift` members.
  int noisy_rows(const RowShape& shape, int shift = 0) const {
    const int filled = static_cast<int>(round_up(shift + shape.target, window_)) - shift;
    if (!shape.closed) return shape.target;
    return slides() ? filled : std::max(shape.target, std::min(filled, room(shape.prompt)));
  }
  // The clean tokens that any of those rows sees.
  int clean_rows(const RowShape& shape, int shift = 0) const {
    return shape.prompt + std::max(0, (shift + shape.target - 1) / window_ * window_ - shift);
  }

  // Clean tokens see their whole block, unless they also predict the next token.
  MaskRule mask_rule(bool causal = false) const { return {slides() || causal ? 1 : window_, window_}; }

 private:
  Kind kind_;
  int window_, context_, canvas_;
};

}  // namespace dlm
