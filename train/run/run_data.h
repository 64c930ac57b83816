#pragma once

#include "data/corpus/kept_rows.h"
#include "eval/evaluation.h"
#include "train/run/run_folder.h"

namespace dlm {

// A run's data: chosen when it starts, kept in its folder, and remembered as hashes.

struct TrainingData {
  Tokenised tokens;
  Dataset dataset;                        // a finished run's has no training rows
  std::optional<TrainedTexts> inherited;  // from the ancestors of a new run
  std::string change;  // of an older run: how its rows differ from those that it has trained on so far
};

TrainingData data_for_resuming(const RunFolder& folder, const Recipe& recipe, const Notice& notice);
// Writes the rows and their hashes into the folder, unless they are there.
void keep_data(const RunFolder& folder, const TrainingData& data, bool will_train);

// What the run and its ancestors were trained on.
TrainedTexts trained_texts(const RunFolder& folder);

// migration.cpp: runs of versions 0.1 and 0.2, which kept no rows.

// Reads the run's files. Throws if they have changed.
TrainingData migrated_data(const RunFolder& folder);
// Adds the run's own texts, for one that has no hashes.
void add_migrated_texts(const RunFolder& folder, TrainedTexts& texts);

// What an evaluation needs to know of a stored run. `is_given` says that the recipe's files are the user's
// choice, in place of those that the run trained on.

// Those files, or else the rows that the run kept out of training. Throws unless they suit the model.
Split split_to_score(const RunFolder& folder, const Recipe& recipe, const Tokenizer& tokenizer,
                     const Model& model, bool is_given, const Notice& notice);
// Has every record make rows of its own, which only given files can.
void keep_records_apart(Recipe& recipe, bool is_given);

// The weights, the precision and the data's name.
Provenance provenance_of(const RunFolder& folder, const Recipe& recipe, const Device& device,
                         const std::string& weights, bool is_given);
// "key=value …" for the keys of the [sample] table that bear on its texts.
std::string sample_settings(const Recipe& recipe);

}  // namespace dlm
