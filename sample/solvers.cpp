#include "sample/solvers.h"

namespace dlm {

void resolve_solver(SampleConfig&, const ModelConfig& model, bool) {
  throw InputError(concat("the method ", model.method, " is not implemented"));
}

std::unique_ptr<Sampler> solver_sampler(const Model&, const SamplerSetup& setup) {
  throw InputError(concat("the sampler ", setup.config.sampler, " is not implemented"));
}

}  // namespace dlm
