#include "engine/kernel_table.h"

#include <cstring>

#include "engine/companion.h"
#include "engine/finite_watch.h"
#include "engine/profiler.h"

namespace dlm {

void KernelTable::add(const char* kernels, Kernel kernel) {
  expect(count_ < kCapacity, "too many devices in one kernel table");
  entries_[count_++] = {kernels, kernel};
}

void KernelTable::run(Device& device, const char* name, const void* op) const {
  Kernel kernel = nullptr;
  for (int i = 0; i < count_ && kernel == nullptr; ++i) {
    if (std::strcmp(entries_[i].kernels, device.kernels()) == 0) kernel = entries_[i].kernel;
  }
  CpuCompanion* companion = CpuCompanion::of(device);
  if (kernel == nullptr && companion == nullptr) throw_missing_kernel(device, name);
  const auto call = [&] {
    const OpRange range(device, name);
    if (companion != nullptr) return companion->run(*this, kernel, device, name, op);
    kernel(device, op);
  };

  FiniteWatch* watch = FiniteWatch::active();
  if (watch != nullptr) watch->begin_op();
  if (device.profiler != nullptr) {
    device.profiler->time(name, op, call);
  } else {
    call();
  }
  if (watch != nullptr) watch->end_op(name);
}

}  // namespace dlm
