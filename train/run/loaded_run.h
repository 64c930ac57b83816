#pragma once

#include "train/run/plan.h"
#include "train/run/run_folder.h"

namespace dlm {

// Gives a model that `recipe` made its memory, and the weights in a file, or fresh ones if `weights` is
// empty. Returns their step.
int64_t load_for_sampling(Model& model, const Recipe& recipe, const std::string& weights);
int64_t load_for_training(Model& model, const Recipe& recipe, const std::string& weights);

// A trained run, ready to sample and to score.
struct LoadedRun {
  // `changed` is the folder's sampling recipe with the user's choices. `weights` is "ema", "raw" or "best";
  // with none, they are fresh.
  void load(const RunFolder& folder, Recipe changed, const DeviceChoice& choice,
            const std::optional<std::string>& weights);

  Recipe recipe;
  Tokenizer tokenizer;
  std::shared_ptr<Device> device;
  std::shared_ptr<Model> model;
  int64_t step = 0;
};

}  // namespace dlm
