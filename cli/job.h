#pragma once

#include "cli/device_flags.h"
#include "engine/ranks.h"

namespace dlm {

// The flags and the life of a command that can run on several ranks.
class Job {
 public:
  void declare(Flags& flags);

  // Runs `body` on every rank and returns its exit status. Only rank 0 prints, unless another fails alone.
  int run(const std::function<int()>& body);

  // Inside `run`.
  Ranks& ranks() const { return *ranks_; }
  const DeviceChoice& device() const { return device_; }

 private:
  void start();
  [[noreturn]] void fail(int status, const char* reason) const;

  DeviceFlags device_flags_;
  PortingFlags porting_flags_;
  int64_t gpus_ = 0, timeout_ = 600;
  Ranks* ranks_ = nullptr;
  DeviceChoice device_;
};

}  // namespace dlm
