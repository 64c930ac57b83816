#pragma once

#include "train/run/fine_tuning.h"
#include "train/run/plan.h"
#include "train/run/run_data.h"

// How a new run's recipe comes about. `resolve` has the order, and nothing else changes a recipe.
namespace dlm {

// What a new run is made from.
struct RunOrigin {
  std::string recipe;  // a file or a built-in name; if empty, that of `init`
  std::string init;    // the run or model whose weights it starts from, if any
  bool has_new_files = false;
  std::function<void(Recipe&)> change;  // the flags
};

// Where it is to train.
struct Venue {
  DeviceChoice device;
  Ranks& ranks;
  bool is_dry = false;             // it is only planned
  std::optional<double> deadline;  // a value of now()
};

struct Resolved {
  Recipe recipe;
  std::optional<Parent> parent;
  std::unique_ptr<Device> device;
  std::optional<TrainingData> data;  // a dry run may do without
};

// Bad input is refused here, before anything is written.
Resolved resolve(const RunOrigin& origin, const Venue& venue, const Notice& notice);

// The stages.

// Gives `recipe` the keys that the parent's weights, tokenizer and table were made with. Throws if its
// network is another, or if the user gave one of those keys another value.
void inherit(Recipe& recipe, const Parent& parent, const Notice& notice);
// What fades in starts in full, unless a flag says otherwise, or a file has other steps than the parent had.
void skip_fade_ins(Recipe& recipe, const Parent& parent);
// "KEY is A, not B" for each key with this fact in which the parent differs.
std::vector<std::string> differences(Recipe child, Recipe parent, KeyFact fact);

// Reads the data, fits the lengths to it, and writes down what the run must know later.
// A `parent` hands down its tokenizer and table.
TrainingData fit_to_data(Recipe& recipe, const RunFolder* parent, const Notice& notice);

// For a pretrained network. A CPU gains nothing from more than about 512 tokens at a time, which take
// megabytes each. A GPU gets the most that fit, up to about 8,192. The ranks have no say, or the bits would
// depend on their number.
void fit_micro_batch(Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice);

// Times a few steps and a small validation, and sets train.steps so that the run ends by `deadline`. The
// batch, the validation and the warm-ups shrink to suit that. Rank 0's clock decides.
void fit_to_deadline(Recipe& recipe, double deadline, const Dataset& dataset, const DeviceChoice& choice,
                     Ranks& ranks);

}  // namespace dlm
