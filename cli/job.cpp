#include "cli/job.h"

#include <chrono>
#include <thread>

#include "cli/terminal.h"
#include "engine/ranks/launch.h"
#include "engine/ranks/launcher_pause.h"

namespace dlm {

void Job::declare(Flags& flags) {
  device_flags_.declare(flags);
  flags.add_count("--gpus", gpus_, 1, 64, "Use this many of this machine's GPUs, with a process for each");
  flags.add_count("--rank-timeout", timeout_, 1, INT32_MAX,
                  "Seconds that a rank waits for the others before it ends the job (default: 600)");
  porting_flags_.declare(flags);
}

int Job::run(const std::function<int()>& body) {
  ranks_ = &launched_ranks();
  if (gpus_ > 0 && ranks_->count() == 1) {
    ranks_ = &fork_ranks(static_cast<int>(gpus_));
  } else if (gpus_ > 0) {
    fail(2, "--gpus starts its own ranks; under mpirun or srun, leave it out");
  }
  try {
    int status = 0;
    {
      LauncherPause pause;  // ends first, since leaving needs the launcher
      start();
      pause.arm(*ranks_);
      status = porting_flags_.run(body);
    }
    ranks_->leave();
    return ranks_->leads() ? status : 0;
  } catch (const std::exception& error) {
    if (ranks_->count() == 1) throw;
    fail(dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1, error.what());
  }
}

void Job::start() {
  if (!ranks_->leads()) mute_terminal();
  ranks_->join(static_cast<int>(timeout_));
  // Unless the launcher has bound each rank to its own cores, every one would take them all.
  if (const int sharing = ranks_->local_count(); sharing > 1) {
    const int cores = static_cast<int>(std::thread::hardware_concurrency());
    omp_set_num_threads(std::clamp(cores / sharing, 1, omp_get_max_threads()));
  }
  device_ = device_flags_.choice();
  device_.name = device_for_rank(device_.name, *ranks_, gpus_ > 0);
}

// Most errors strike every rank alike. Rank 0 then says it once, and its end ends the others while they
// pause.
void Job::fail(int status, const char* reason) const {
  if (!ranks_->leads()) std::this_thread::sleep_for(std::chrono::seconds(5));
  if (status_is_shown()) print_notice("");  // ends a status line
  ranks_->abandon(status, one_line(reason));
}

}  // namespace dlm
