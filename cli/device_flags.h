#pragma once

#include <omp.h>

#include "cli/command.h"
#include "train/plan.h"

namespace dlm {

// The flags of every command that computes.
class DeviceFlags {
 public:
  void declare(Flags& flags) {
    flags.add("--device", name_,
              "cpu, cuda or another name from `dlm info` (default: a GPU if there is one)");
    flags.add_count("--threads", threads_, 1, 1024, "CPU threads (default: all)");
  }

  // The thread count also holds for what runs beside the device, such as tokenising.
  DeviceChoice choice() const {
    if (threads_ > 0) omp_set_num_threads(static_cast<int>(threads_));
    return {name_, static_cast<int>(threads_)};
  }

 private:
  std::string name_ = "auto";
  int64_t threads_ = 0;
};

// The flags that let the CPU help a device that is being ported. See docs/porting.md.
class PortingFlags {
 public:
  void declare(Flags& flags);
  // Runs `body` with that help, and returns its exit status.
  int run(const std::function<int()>& body) const;

 private:
  bool fallback_ = false, compare_ = false;
  std::optional<double> tolerance_;
};

}  // namespace dlm
