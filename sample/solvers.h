#pragma once

#include <array>

#include "sample/sampler.h"

namespace dlm {

inline constexpr std::array kSolverNames{"rebuild", "ddpm", "ddim", "hybrid"};

// Makes the automatic choices for a Smoothie, Embedding or Simplex model, and refuses what it cannot do.
void resolve_solver(SampleConfig& config, const ModelConfig& model, bool conditional);

std::unique_ptr<Sampler> solver_sampler(const Model& model, const SamplerSetup& setup);

}  // namespace dlm
