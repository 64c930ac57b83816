#pragma once

#include "models/clock/clock.h"

namespace dlm {

// Ours, for clock.guess_weight: the latents' cross-entropy at every noise level. The diffusion term has
// almost no weight at heavy noise, where Cache Grab's guesses are made.
//
// A schedule that descended this loss would learn to add no noise, and one backward pass cannot tell the
// losses of a latent apart. So while the schedule learns, a random quarter of the examples is spared the loss
// and stands for them all in the gradient of γ, and the others pay for the spared.
class GuessLoss {
 public:
  GuessLoss(Device& device, const ClockConfig& config, std::span<const Noised> rows, const Step& step);

  // The same values, with none of this loss in their gradient.
  Tensor shielded(Tensor gamma) const;
  void add(const Tensor& total, const Tensor& cross_entropy) const;

 private:
  Tensor weights_;                    // absent if there is no such loss
  RowIndex reconstructing_, spared_;  // each such latent's own number, or -1
};

// Ours, for clock.scatter. A latent teaches most when it is hidden and its neighbours are plain, which a
// clock's own times seldom bring about. So some latents are finished, and some of the others are pure noise.
// A sliding clock's finished tokens are shown, as it would have committed them. A schedule that learns would
// be misled by these times, so then there are none.
void scatter(Noised& row, const Clock& clock, const Step& step);

}  // namespace dlm
