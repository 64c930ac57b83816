#pragma once

#include "data/corpus/trained_texts.h"
#include "eval/evaluation.h"
#include "train/run/run_folder.h"

namespace dlm {

// A run's data: chosen when it starts, found again when it resumes or is evaluated, and remembered as hashes.

struct TrainingData {
  Dataset dataset;
  std::vector<Shard> shards;  // of the training split
  TrainedTexts inherited;     // from the run's ancestors
};

// Fits the recipe's lengths to the data unless the user chose them, and writes down what the run must know
// later. A `parent` hands down its tokenizer and table.
TrainingData data_for_new_run(Recipe& recipe, const RunFolder* parent, const Notice& notice);
TrainingData data_for_resuming(const RunFolder& folder, const Recipe& recipe, const Notice& notice);
void record_texts(const RunFolder& folder, const TrainingData& data);

// What the run and its ancestors were trained on. A run that has no hashes needs its files for that.
TrainedTexts trained_texts(const RunFolder& folder);
// The run's validation split. Throws if its data has changed.
Split held_out_split(const RunFolder& folder, const Recipe& recipe, const Tokenizer& tokenizer,
                     const Notice& notice);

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
