#pragma once

#include <limits>

#include "engine/tools/build_facts.h"
#include "train/step/trainer.h"

// Weights and checkpoints, as safetensors files of named fp32 tensors. Each is replaced atomically, holds a
// format version and a checksum, and says nothing of time or host.
namespace dlm {

// What resuming needs beside the tensors. Random numbers and the data's order follow from the step.
struct Progress {
  int64_t step = 0;  // steps done
  double best_validation = std::numeric_limits<double>::infinity();
};

// `flat` is a buffer with the parameters' layout. `ties` go into the metadata.
void save_weights(const std::string& path, const Parameters& parameters, const Tensor& flat, int64_t step,
                  Facts ties);
// Reads a weights file, or the raw weights of a checkpoint. Returns their step.
int64_t load_weights(const std::string& path, Parameters& parameters);

void save_checkpoint(const std::string& path, const Trainer& trainer, const Progress& progress, Facts ties);
Progress load_checkpoint(const std::string& path, Trainer& trainer);

}  // namespace dlm
