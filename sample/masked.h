#pragma once

#include "models/masked.h"
#include "sample/sampler.h"

namespace dlm {

// Unmasks block after block. Each call predicts the block's masked tokens, and caches the block before if
// that has just been finished. What it reveals depends on the sampler:
//   ancestral      the masks that do not survive the next of N steps. Steps in which all survive take no call
//   first-hitting  one mask, chosen uniformly: the limit of a large N
//   confidence     the most probable, and all whose top probability has reached η
std::unique_ptr<Sampler> masked_sampler(const MaskedModel& model, const SamplerSetup& setup);

}  // namespace dlm
