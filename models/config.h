#pragma once

#include <string>

#include "models/smoothie_config.h"

// The recipe's [model], [clock] and [masked] tables. `dlm recipes --keys` describes each key.
namespace dlm {

struct NetworkConfig {
  std::string network = "dit";
  int layers = 12, width = 768, heads = 12;
  int kv_heads = 0, head_size = 0, hidden = 0;  // 0: what the others imply
  int condition = 128;
  double dropout = 0.1, rope_base = 10000, logit_cap = 30;
  bool tied = false, aligned = false;

  bool is_qwen() const { return network == "qwen3"; }
  int key_heads() const { return kv_heads > 0 ? kv_heads : heads; }
  int head_width() const { return head_size > 0 ? head_size : width / heads; }
  int hidden_width() const { return hidden > 0 ? hidden : (is_qwen() ? 3 : 4) * width; }
};

struct ClockConfig {
  std::string kind = "sliding";
  int window = 16, latent = 16, level_features = 256;
  double gamma0 = -3, gamma1 = 6;
  double reconstruction_share = 0.125, self_conditioning = 0.25, joint_weight = 0, shared_time = 0;
  int prior_warmup = 5000;
};

struct MaskedConfig {
  int block = 16;
  double least_rate = 0.001, most_rate = 1;
  bool weighted = true;
};

struct ModelConfig {
  std::string method = "clock";
  NetworkConfig network;
  ClockConfig clock;
  MaskedConfig masked;
  SmoothieConfig smoothie;

  bool is_masked() const { return method == "bd3lm" || method == "mdlm"; }
  bool reads_embeddings() const {
    return method == "smoothie" || method == "embedding" || method == "simplex";
  }
};

}  // namespace dlm
