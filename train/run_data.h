#pragma once

#include "data/trained_texts.h"
#include "train/run_folder.h"

// A run's data: chosen when it starts, found again when it resumes or is evaluated, and remembered as hashes.
namespace dlm {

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

}  // namespace dlm
