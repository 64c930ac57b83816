#pragma once

#include <optional>

#include "data/corpus/trained_texts.h"
#include "data/io/json_line.h"
#include "eval/likelihood.h"
#include "train/recipe/recipe.h"
#include "train/run/checkpoint.h"
#include "train/run/run_folder.h"
#include "train/step/trainer.h"

namespace dlm {

constexpr int kValidationsInRun = 10;  // unless train.valid_every says otherwise

struct Validation {
  std::optional<Perplexity> perplexity;  // absent if nothing was kept out
  std::vector<Record> samples;           // a source, if the model takes one, and what it wrote
};

// How many rows a validation scores, counting each draw of a small split's.
int64_t scored_rows(const TrainConfig& config, const Dataset& dataset);

// Every validation of a run draws the same noise, so that two of them differ only by the weights. The ranks
// share the scoring, and rank 0 alone writes the samples.
Validation validate(const Model& model, const Recipe& recipe, const Dataset& dataset, Ranks& ranks);

// Adds how many of the validation split's rows and sources were trained on: null if that is not known.
JsonLine& add_overlap(JsonLine& line, const Overlap& overlap);

struct TrainingStatus {
  int64_t step, last_step;
  double loss;  // the mean since the last status. It is no bound, so it is never shown as a perplexity
  double tokens_per_second, seconds_left;
};

// How the loop reports, and learns that it should stop.
class TrainingObserver {
 public:
  virtual ~TrainingObserver() = default;
  virtual void on_status(const TrainingStatus& status) = 0;
  virtual void on_validation(int64_t step, const Validation& validation, bool is_best) = 0;
  // The steps after `from` are about to be taken again, to find where the numbers went wrong.
  virtual void on_replay(const NotFinite& failure, int64_t from) = 0;
  virtual bool wants_to_stop() = 0;
};

// Trains from the folder's checkpoint, or from the start if it has none, until `stop_at` steps are done or
// any rank's observer wants to stop. Rank 0 saves, on a timer and at the end. Returns the steps done.
// `overlap` is the validation split's with training.
int64_t run_loop(Trainer& trainer, const Recipe& recipe, const Dataset& dataset, const Overlap& overlap,
                 const RunFolder& folder, int64_t stop_at, TrainingObserver& observer);

// Takes step `number` under watch, and names the first op whose result is not finite, on any rank. Empty if
// this time there is none. The trainer is of no use afterwards.
std::string first_non_finite_op(Trainer& trainer, int64_t number);

// The averaged weights' loss for each token of the run's first few rows, always with the same noise.
double loss_on_first_rows(const Trainer& trainer, const TrainConfig& config, const Corpus& corpus);

// Throws if that loss is clearly above both `inherited_loss` and the untrained weights', or if the weights
// have blown up and learned little. It takes the trainer back to the untrained ones.
void expect_no_divergence(Trainer& trainer, const TrainConfig& config, const Corpus& corpus,
                          double inherited_loss);

}  // namespace dlm
