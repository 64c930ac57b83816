#pragma once

#include "eval/provenance.h"
#include "train/run_folder.h"

// What an evaluation needs to know of a stored run. `is_given` says that the recipe's files are the user's
// choice, in place of those that the run trained on.
namespace dlm {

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
