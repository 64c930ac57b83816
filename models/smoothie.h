#pragma once

#include "models/model.h"

namespace dlm {

// Smoothie, Embedding or Simplex, as the configuration's method says.
std::unique_ptr<Model> make_smoothie_model(Device& device, const ModelConfig& config, const TextShape& text);

}  // namespace dlm
