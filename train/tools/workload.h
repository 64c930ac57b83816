#pragma once

#include "ops/check/sizes.h"
#include "train/run/run_folder.h"

namespace dlm {

// A model and the rows that it is profiled on.
struct Workload {
  Recipe recipe;
  TextShape text;
  std::shared_ptr<const Corpus> rows;
  std::string summary;     // of the rows
  std::string weights;     // a file; none leaves them as they start
  int target = INT32_MAX;  // the tokens after a random row's prompt
  bool is_random = false;
  int64_t kept_bytes = 0;  // of the rows that a run keeps in its folder

  std::vector<Token> prompt(int64_t step, int64_t index) const;
};

std::string data_summary(const std::vector<std::string>& files);

// Random tokens, as many as the recipe allows or as `sizes` says: prompt, target and vocabulary. `run` is
// the one that the recipe came from, if any, and has its tokenizer.
Workload random_workload(Recipe recipe, Sizes sizes = Sizes(), const RunFolder* run = nullptr);
// The rows that `dlm train` would make of the recipe's data.
Workload data_workload(Recipe recipe, const Notice& notice);
// A run's weights and tokenizer, and the data of `recipe`.
Workload run_workload(const RunFolder& run, const Recipe& recipe, const Notice& notice);
// The run's own rows and weights if they are there, and fewer rows if a step would take long on this device.
Workload quick_workload(const RunFolder& folder, Recipe recipe, Model& model);

}  // namespace dlm
