#include "cli/flags.h"

#include <fmt/format.h>

#include <chrono>
#include <set>
#include <thread>
#include <utility>

#include "cli/terminal.h"
#include "engine/ranks/launch.h"
#include "engine/ranks/launcher_pause.h"
#include "engine/tools/companion.h"

namespace dlm {

void PortingFlags::declare(Flags& flags) {
  flags.add("--cpu-fallback", fallback_, "Run the ops that the device lacks on the CPU, and list them");
  flags.add("--compare-cpu", compare_, "Run every op on the CPU too, and stop at the first that differs");
  flags.add("--compare-tolerance", tolerance_,
            "The error that it allows (default: by the op and its precision)");
}

int PortingFlags::run(const std::function<int()>& body) const {
  if (tolerance_ && !(compare_ && *tolerance_ > 0))
    throw InputError("--compare-tolerance takes a positive number, and goes with --compare-cpu");
  if (!fallback_ && !compare_) return body();
  std::set<std::string> listed;
  CpuCompanion::Options options{.compare = compare_, .tolerance = tolerance_.value_or(0)};
  if (fallback_) {
    options.on_fallback = [&listed](const Device& device, const char* op) {
      if (listed.insert(op).second)
        print_notice(concat("on the CPU, as ", device.kernels(), " lacks it: ", op));
    };
  }
  const CpuCompanion companion(options);
  const int status = body();
  if (!compare_) return status;
  int64_t calls = 0;
  std::string ops;
  for (const auto& [op, count] : companion.agreed()) {
    calls += count;
    ops += concat(ops.empty() ? ": " : ", ", op);
  }
  print_notice(fmt::format("{} calls agree with the CPU (largest error {:.0e}){}", calls,
                           companion.worst_error(), ops));
  return status;
}

void Job::declare(Flags& flags) {
  device_flags_.declare(flags);
  flags.add_count("--gpus", gpus_, 1, 64, "Use this many of this machine's GPUs, with a process for each");
  flags.add_count("--rank-timeout", timeout_, 1, INT32_MAX,
                  "Seconds that a rank waits for the others before it ends the job (default: 600)");
  porting_flags_.declare(flags);
}

std::optional<int64_t> Job::only_plan() {
  plans_gpus_ = gpus_ > 0;
  return plans_gpus_ ? std::optional(std::exchange(gpus_, 0)) : std::nullopt;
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
  share_cores(*ranks_);
  device_ = device_flags_.choice();
  if (plans_gpus_ && device_.name == "auto") device_.name = "cuda";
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
