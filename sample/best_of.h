#pragma once

#include "sample/sampler.h"

namespace dlm {

// Minimum Bayes risk: the draw that agrees most with the others, or the first of those that tie. Two texts
// agree by the F1 of their tokens and pairs of tokens. The result has the calls of all the draws.
Sample most_agreed(std::span<const Sample> draws);

}  // namespace dlm
