#pragma once

#include "cli/data_flags.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"

namespace dlm {

// The files that the flags name, or else the rows that the run kept out of training.
inline Split held_out(TrainedRun& run, const DataFlags& flags) {
  DataOptions& data = run.recipe.data;
  if (flags.any() && !flags.has_files()) throw InputError("--source and --target go with --data");
  flags.apply(data);
  Split split;
  if (flags.has_files() || data.files.empty()) {
    split = load_split(data, run.tokenizer, print_notice);
  } else {
    if (!data.valid.empty()) data.files = data.valid;  // then the training files are not needed
    Dataset dataset = load_dataset(data, run.tokenizer, print_notice);
    if (data.valid.empty() && dataset.fingerprint != run.recipe.run.data_fingerprint) {
      throw InputError(
          "the run's data or its settings have changed, so the rows it kept out are unknown; give --data "
          "FILE");
    }
    split = std::move(dataset.valid);
  }
  if (!split.rows || split.rows->size() == 0)
    throw InputError("no rows were kept out of training; give --data FILE");
  if (run.recipe.run.conditional == split.pairs.empty()) {
    throw InputError(run.recipe.run.conditional
                         ? "this model was trained on pairs: name the columns with --source and --target"
                         : "this model was trained on plain text: leave out --source");
  }
  return split;
}

}  // namespace dlm
