#pragma once

#include "models/clock.h"
#include "sample/sampler.h"

namespace dlm {

// The standard sampler, with N updates a token and a window of S. Token ℓ, counted from 0, enters as pure
// noise at call ⌊ℓ·N/S⌋, and its Nth call, which sees it at u = 1/N, commits it. Each call is one fused
// forward pass: it caches the newly committed tokens and denoises the window.
std::unique_ptr<Sampler> clock_sampler(const ClockModel& model, const SamplerSetup& setup);

// The Gaussian posterior step from γ_t down to γ_s, towards an estimate e:  z ← keep·z + towards·e +
// spread·ε. A noise temperature τ below 1 pulls towards e harder, which sharpens the samples.
struct PosteriorStep {
  PosteriorStep(double gamma_t, double gamma_s, double noise_temperature);
  double keep, towards, spread;
};

}  // namespace dlm
