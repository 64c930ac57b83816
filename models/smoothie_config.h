#pragma once

namespace dlm {

// The recipe's [smoothie] table, which also serves the Embedding and Simplex baselines.
struct SmoothieConfig {
  int encoder_layers = 6;
};

}  // namespace dlm
