#pragma once

#include "engine/ranks/ranks.h"

// A second after Open MPI's mpirun has passed on SIGTERM it kills its ranks, which is too soon to finish a
// step and save. A rank cannot outlive it either, since MPI then aborts. So a rank that needs time suspends
// it.
namespace dlm {

// While this lives, `pause_launcher` works. Make it before any thread has been started.
class LauncherPause {
 public:
  LauncherPause();
  LauncherPause(const LauncherPause&) = delete;
  LauncherPause& operator=(const LauncherPause&) = delete;
  ~LauncherPause();  // lets the launcher go on, as any end of this process does

  // Every rank calls it, once they have met.
  void arm(Ranks& ranks);
  void pause() const;

 private:
  int launcher_ = 0, guardian_ = 0, lifeline_ = -1;
  std::vector<int> neighbours_;
};

// Safe in a signal handler. Does nothing unless Open MPI started this very process.
void pause_launcher();

}  // namespace dlm
