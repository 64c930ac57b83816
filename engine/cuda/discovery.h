#pragma once

#include <string>
#include <vector>

#include "engine/device.h"

// Which GPUs this machine has, and which of them this build can run on.
namespace dlm {

// What kernels need to know of a GPU. The defaults are an H100's.
struct GpuFacts {
  std::string description = "no GPU (sizes as on sm_90)";
  std::string name = "no GPU";
  int capability = 90;  // 75 for sm_75
  int multiprocessors = 132;
  size_t shared_limit = 227 << 10;  // bytes a block
  int64_t gibibytes = 80;           // whole ones, since drivers keep back different amounts
  bool has_warpgroups = true;
};

// Starts none of them, since that would take memory on each.
std::vector<DeviceListing> list_gpus();

// Makes GPU number `variant` this thread's, or the first usable one if that is empty. With `shape_only` it
// starts none, and gives the defaults where there is none.
GpuFacts choose_gpu(const std::string& variant, bool shape_only);

}  // namespace dlm
