#pragma once

#include "sample/method.h"

namespace dlm {

// How well one call undoes the noise of one time.
struct Denoising {
  double loss = 0;
  double accuracy = 0, noisy_accuracy = 0;  // in percent, of the network's tokens and of the state's own
  std::vector<Probe> probes;                // for each example, with `noisy` cut to its target
};

// The method must have a probe.
Denoising denoise_at(double t, const Method& method, const Model& model, Examples examples, size_t batch,
                     uint64_t seed);

}  // namespace dlm
