#pragma once

#include "engine/memory/parameters.h"
#include "models/config.h"

// A network's tensors, as `transformers` saves them.
namespace dlm {

constexpr const char *kEmbeddings = "model.embed_tokens.weight", *kHead = "lm_head.weight";
// The part of Llama 3's rotary scaling that our network fixes.
constexpr const char* kLlama3Scaling =
    R"({"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192})";

struct TensorPart {
  std::string name;
  int64_t rows;  // 0 for a vector
  int64_t cols;
  int64_t unused_before = 0, unused_after = 0;  // numbers that are no part of the parameter

  std::vector<int64_t> shape() const { return rows > 0 ? std::vector{rows, cols} : std::vector{cols}; }
  int64_t count() const { return std::max<int64_t>(rows, 1) * cols; }
};

// Of a Llama or Qwen: the tensors that make a parameter when they are laid end to end. None if a next-token
// model lacks it.
std::vector<TensorPart> parts_of(const Parameters::Entry& entry, const NetworkConfig& network);
// Of a released diffusion model's DiT, which has the mask as one more token after `tokens`.
TensorPart released_part_of(const Parameters::Entry& entry, int64_t tokens);

}  // namespace dlm
