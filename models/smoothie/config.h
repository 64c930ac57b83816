#pragma once

#include <string>

namespace dlm {

// The recipe's [smoothie] table, which also serves the Embedding and Simplex baselines. The defaults are the
// paper's.
struct SmoothieConfig {
  double sigma_min = 1.5, sigma_max = 200, schedule_scale = 5, delta = 1, simplex_value = 5;
  std::string variance = "paper";
  double self_conditioning = 0.5;
  int encoder_layers = 6, self_conditioning_layers = 3;
  bool as_authors = false;  // the full-size recipes set it

  // Ours, for learning at a laptop's size. The defaults turn each off.
  double simplex_first = 0, simplex_last = 1;
  int canvas_margin = 0;
  bool pre_norm = false, rotary = false, copying_start = false, rescale_input = false;
};

}  // namespace dlm
