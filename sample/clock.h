#pragma once

#include "models/clock.h"
#include "sample/sampler.h"

namespace dlm {

// A sampler named after a commit rule (commit_rules.h), or "ssd". docs/clock.md describes them.
std::unique_ptr<Sampler> clock_sampler(const ClockModel& model, const SamplerSetup& setup);

}  // namespace dlm
