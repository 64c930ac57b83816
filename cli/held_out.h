#pragma once

#include "cli/data_flags.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "train/evaluating.h"

namespace dlm {

// The files that the flags name, or else the rows that the run kept out of training.
inline Split held_out(TrainedRun& run, const DataFlags& flags) {
  if (flags.any() && !flags.has_files()) throw InputError("--source and --target go with --data");
  flags.apply(run.recipe);
  return split_to_score(RunFolder(run.path()), run.recipe, run.tokenizer, *run.model, flags.has_files(),
                        print_notice);
}

}  // namespace dlm
