#pragma once

#include "train/checkpoint.h"
#include "train/run_folder.h"
#include "train/validation.h"

namespace dlm {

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

}  // namespace dlm
