#pragma once

#include "cli/data_flags.h"
#include "cli/terminal.h"
#include "cli/trained_run.h"
#include "train/run_data.h"

namespace dlm {

// The files that the flags name, or else the rows that the run kept out of training.
inline Split held_out(TrainedRun& run, const DataFlags& flags) {
  const DataOptions& data = run.recipe.data;
  if (flags.any() && !flags.has_files()) throw InputError("--source and --target go with --data");
  flags.apply(run.recipe);
  Split split = flags.has_files() || data.files.empty()
                    ? load_split(data, run.tokenizer, print_notice)
                    : held_out_split(RunFolder(run.path()), run.recipe, run.tokenizer, print_notice);
  if (!split.rows || split.rows->size() == 0)
    throw InputError(flags.has_files() ? data.files.front() + ": no row fits the length limits"
                                       : "no rows were kept out of training; give --data FILE");
  if (run.recipe.run.conditional == split.pairs.empty()) {
    throw InputError(run.recipe.run.conditional
                         ? "this model was trained on pairs: name the columns with --source and --target"
                         : "this model was trained on plain text: leave out --source");
  }
  if (flags.has_files())
    expect_known(*split.rows, run.tokenizer, run.model->text().embeddings.get(), data.files.front());
  return split;
}

}  // namespace dlm
