#pragma once

#include "train/run/run_folder.h"

namespace dlm {

// Writes a run's next-token model into a new folder, as `transformers` saves one. Throws if Llama's and
// Qwen's classes could not give the same logits.
void export_to_transformers(const RunFolder& run, const std::string& weights, const std::string& path);

}  // namespace dlm
