#pragma once

#include "sample/solvers.h"

namespace dlm {

// Ours, for small models, which are often unsure. With the default keys it is `model.estimate(output,
// decodes)`, as in the paper. Otherwise the end token is decided apart from the others.
SmoothieModel::Estimate adjusted_estimate(const SmoothieModel& model, const SolverConfig& config, Token end,
                                          const Tensor& output, bool decodes);

}  // namespace dlm
