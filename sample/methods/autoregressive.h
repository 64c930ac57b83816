#pragma once

#include "models/decoder/decoder.h"
#include "sample/sampler.h"

namespace dlm {

// One token a call, from any model that was trained to predict the next one.
std::unique_ptr<Sampler> autoregressive_sampler(const DecoderModel& model, const SamplerSetup& setup);

}  // namespace dlm
