#pragma once

#include <cstdint>
#include <string>

#include "engine/error.h"

namespace dlm {

// A device's refusal to allocate. Whoever knows what the memory was for may give better advice.
struct OutOfMemory : InputError {
  explicit OutOfMemory(const std::string& why)
      : InputError(why + "; lower train.micro_batch, or --batch when sampling"), cause(why) {}

  std::string cause;
};

// The bytes past which Linux kills this process's container or job: the least limit of its control group and
// of those above it. INT64_MAX if there is none.
int64_t container_memory_limit(const std::string& cgroup = "/sys/fs/cgroup",
                               const std::string& membership = "/proc/self/cgroup");

}  // namespace dlm
