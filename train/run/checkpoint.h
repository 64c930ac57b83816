#pragma once

#include <limits>

#include "data/io/weights.h"
#include "train/step/trainer.h"

namespace dlm {

// What resuming needs beside the tensors. Random numbers and the data's order follow from the step.
struct Progress {
  int64_t step = 0;  // steps done
  double best_validation = std::numeric_limits<double>::infinity();
};

// `flat` is a buffer with the parameters' layout. `ties` go into the metadata.
void save_weights(const std::string& path, const Parameters& parameters, const Tensor& flat, int64_t step,
                  Facts ties);

void save_checkpoint(const std::string& path, const Trainer& trainer, const Progress& progress, Facts ties);
Progress load_checkpoint(const std::string& path, Trainer& trainer);

}  // namespace dlm
