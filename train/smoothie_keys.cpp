#include "train/recipe_keys.h"

namespace dlm {

std::vector<RecipeKey> smoothie_keys(Recipe& recipe) {
  SmoothieConfig& smoothie = recipe.model.smoothie;
  SolverConfig& solver = recipe.sample.solver;
  // clang-format off
  return {
      {"smoothie.sigma_min", &smoothie.sigma_min, "σ at t = 0, as for embeddings of width 768", 1, 1e6},
      {"smoothie.sigma_max", &smoothie.sigma_max, "the same at t = 1", 1, 1e6},
      {"smoothie.schedule_scale", &smoothie.schedule_scale,
       "d_s; more spends longer at low noise in Smoothie, and at high noise in Embedding", 1e-2, 1e3},
      {"smoothie.delta", &smoothie.delta, "δ, the noise on the scores in training", 0, 8},
      {"smoothie.variance", &smoothie.variance,
       "paper: δ², or (1 - σ⁻⁴)·δ² for DDPM and DDIM; code: (1 - (σmin/σ)⁴)·δ² everywhere", 0, 0, {"paper", "code"}},
      {"smoothie.simplex_value", &smoothie.simplex_value, "k, the size of Simplex's logits", 1e-2, 100},
      {"smoothie.simplex_first", &smoothie.simplex_first, "where Simplex's t = 0 lies on the cosine schedule", 0, 1},
      {"smoothie.simplex_last", &smoothie.simplex_last, "and its t = 1", 0, 1},
      {"smoothie.self_conditioning", &smoothie.self_conditioning,
       "the share of examples that see a first prediction; 0 turns it off everywhere", 0, 1},
      {"smoothie.encoder_layers", &smoothie.encoder_layers, "blocks of the source's encoder", 1, 1024},
      {"smoothie.self_conditioning_layers", &smoothie.self_conditioning_layers,
       "blocks of the last prediction's encoder", 0, 1024},
      {"smoothie.canvas_margin", &smoothie.canvas_margin,
       "first try a canvas this much longer than the source; 0: always the longest", 0, kLongest},
      {"smoothie.pre_norm", &smoothie.pre_norm, "normalise before each branch, not after each sum"},
      {"smoothie.rotary", &smoothie.rotary, "rotary positions too, in self- and cross-attention"},
      {"smoothie.copying_start", &smoothie.copying_start,
       "cross-attention starts by passing on the source's embeddings near each position"},
      {"smoothie.rescale_input", &smoothie.rescale_input,
       "Smoothie's network reads h_t as a linear estimate of the embedding"},

      {"sample.steps", &solver.steps, "of Smoothie's solvers (--steps)", 1, kWidest},
      {"sample.delta", &solver.delta,
       "δ̃, the solvers' noise; -1: 0.1 if conditional, else 1 (--delta)", -1, 100},
      {"sample.ddpm_share", &solver.ddpm_share, "of the hybrid solver's steps, which come first", 0, 1},
      {"sample.end_threshold", &solver.end_threshold,
       "a predicted embedding becomes the end token's if it holds more of it than this, and else loses that part; 0: off", 0, 1},
      {"sample.end_probability", &solver.end_probability,
       "Simplex predicts the end token only if it is more probable than this, and else the best other one", 0, 1},
      {"sample.strength", &solver.strength, "a predicted embedding is scaled to this RMS; 0: off", 0, 100},
      {"sample.feed_back", &solver.feed_back, "a self-conditioned Smoothie network sees its last prediction"},
  };
  // clang-format on
}

}  // namespace dlm
