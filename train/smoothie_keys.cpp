#include "train/recipe_keys.h"

namespace dlm {

std::vector<RecipeKey> smoothie_keys(Recipe& recipe) {
  SmoothieConfig& smoothie = recipe.model.smoothie;
  SolverConfig& solver = recipe.sample.solver;
  // clang-format off
  return {
      {"smoothie.encoder_layers", &smoothie.encoder_layers, "blocks of the source's encoder", 1, 1024},

      {"sample.steps", &solver.steps, "of Smoothie's solvers (--steps)", 1, kWidest},
      {"sample.delta", &solver.delta, "δ̃, the solvers' noise; -1: 0.1 if conditional, else 1 (--delta)", -1, 100},
  };
  // clang-format on
}

}  // namespace dlm
