#pragma once

#include "engine/tools/profiler.h"
#include "train/loop.h"

namespace dlm {

// Shows a run on stderr, and turns Ctrl-C, SIGTERM, SIGHUP or SIGUSR1 into a request to save and stop. A
// second one kills.
class TrainingDisplay : public TrainingObserver {
 public:
  TrainingDisplay(Measure measure, const Overlap& overlap);

  void on_status(const TrainingStatus& status) override;
  void on_validation(int64_t step, const Validation& validation, bool is_best) override;
  void on_replay(const NotFinite& failure, int64_t from) override;
  bool wants_to_stop() override { return signal() != 0; }
  static int signal();

 private:
  Measure measure_;
  std::string caveat_;  // on each validation
  double last_line_ = 0;
};

void print_profile(const Profiler& profiler, double seconds);

}  // namespace dlm
