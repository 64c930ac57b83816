#pragma once

#include "train/recipe/resolve.h"
#include "train/run/loop.h"
#include "train/tools/workload.h"

namespace dlm {

struct RunOptions {
  std::string folder;
  std::optional<RunOrigin> origin;  // without one, the folder's run resumes
  DeviceChoice device;
  bool is_dry = false;            // it is only planned, and nothing is written
  std::optional<double> minutes;  // fixes the number of steps by timing a few
  int64_t stop_at = INT64_MAX;
};

// A run's life, on every rank: it is planned, started in its folder, trained and finished. Rank 0 alone
// writes, and holds the folder's lock.
class Run {
 public:
  // Settles the recipe, reads the data and plans the memory. Bad input is refused before anything is written.
  Run(RunOptions options, Ranks& ranks, Notice notice);
  const MemoryPlan& plan() const { return plan_; }
  const Recipe& recipe() const { return recipe_; }
  Device& device() const { return *device_; }
  bool was_finished() const { return data_ && !data_->dataset.train; }  // before this command
  // What it trains on, with fresh weights.
  Workload workload() const;

  // Makes the model, and the folder of a new run. What follows needs a started run.
  void start();
  const Dataset& dataset() const { return data_->dataset; }
  Measure measure() const {
    return trainer_ ? trainer_->model().measure() : Measure::kLoss;
  }                                                    // of its validations
  const Overlap& overlap() const { return overlap_; }  // of the validation split with training

  // Goes on from the last checkpoint, and saves. Returns the steps done.
  int64_t train(TrainingObserver& observer);
  // After the last step: throws if the run has diverged, and otherwise drops its training rows.
  void finish();

 private:
  bool is_new() const { return options_.origin.has_value(); }
  bool only_converts() const { return recipe_.train.steps == 0; }
  bool writes() const { return !options_.is_dry && ranks_.leads(); }
  Resolved reopen();
  void create_folder();
  void save_first_weights();
  void update_folder();

  RunOptions options_;
  Ranks& ranks_;
  Notice notice_;
  RunFolder folder_;
  Recipe recipe_;
  std::optional<Parent> parent_;
  std::unique_ptr<Device> device_;
  std::optional<TrainingData> data_;
  TextShape text_;
  Facts facts_;
  MemoryPlan plan_;
  std::optional<Trainer> trainer_;  // unless there are no steps
  Overlap overlap_;
  int64_t steps_done_ = 0;
};

}  // namespace dlm
