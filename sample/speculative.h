#pragma once

#include "models/clock/clock.h"
#include "sample/sampler.h"

namespace dlm {

// Self-speculative decoding (Figure 3, Appendix E.2). A call does one or both of these:
//   verify   run guesses as clean tokens, and commit those that the rows before predict
//   draft    denoise the window, which then gives the next call its guesses
// The paper alternates them. Ours: if the guesses should all hold, the window behind them is denoised at
// once. Each call also commits the prediction that follows the matches. So every token is the autoregressive
// sampler's, and guesses decide only how many calls that takes.
//
// Ours too, with sample.lookup: earlier spans of the text propose beside the window, and a row is run only if
// it should pay for its time.
std::unique_ptr<Sampler> speculative_sampler(const ClockModel& model, const SamplerSetup& setup);

}  // namespace dlm
