#pragma once

#include "models/config.h"
#include "ops/matmul/linear.h"

// Ours, for model.aligned. The network starts with larger embeddings, and with attention that matches rows
// which are alike and near, and passes them on. A tied head then soon learns to copy the source.
namespace dlm::aligned_start {

constexpr float kEmbeddingGain = 3;

Linear qkv(Parameters& parameters, const std::string& name, const NetworkConfig& config);
Linear out(Parameters& parameters, const std::string& name, const NetworkConfig& config);

}  // namespace dlm::aligned_start
