#pragma once

#include "train/run/fine_tuning.h"
#include "train/run/loop.h"
#include "train/run/plan.h"
#include "train/run/run_data.h"
#include "train/tools/workload.h"

namespace dlm {

// What a new run is made from.
struct RunOrigin {
  std::string recipe;  // a file or a built-in name; if empty, that of `init`
  std::string init;    // the run or model whose weights it starts from, if any
  bool has_new_files = false;
  std::function<void(Recipe&)> change;  // the user's own choices
};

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
  // What it trains on, with fresh weights.
  Workload workload() const;

  // Makes the model, and the folder of a new run. What follows needs a started run.
  void start();
  const Dataset& dataset() const { return data_->dataset; }
  const Model& model() const { return trainer_ ? trainer_->model() : *converted_; }
  const Overlap& overlap() const { return overlap_; }  // of the validation split with training

  // Goes on from the last checkpoint, and saves. Returns the steps done.
  int64_t train(TrainingObserver& observer);
  // Throws if the run has taken its last step and has diverged.
  void finish();

 private:
  bool is_new() const { return options_.origin.has_value(); }
  bool only_converts() const { return recipe_.train.steps == 0; }
  bool writes() const { return !options_.is_dry && ranks_.leads(); }
  bool lacks_its_data(const Recipe& recipe) const;
  Recipe new_recipe() const;
  Recipe stored_recipe();
  void settle_recipe();
  void load_data();
  void fit_steps_to_minutes();
  void create_folder();

  double started_;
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
  std::optional<Trainer> trainer_;
  std::unique_ptr<Model> converted_;  // in its place, if there are no steps
  Overlap overlap_;
  int64_t steps_done_ = 0;
};

}  // namespace dlm
