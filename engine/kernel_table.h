#pragma once

#include "engine/device.h"

// An op is a struct of views with a `kName`. Its table holds one kernel for each kind of device:
//
//   void forward(Cuda& gpu, const NormForward& op) { ... }
//   const bool registered = add_kernels<forward, backward>("cuda");
//
// A kernel's host code runs in a shape-only pass too, so that the scratch it takes is counted. It must touch
// tensor memory only through its device (a launch, a parallel loop), which then does nothing.
namespace dlm {

// A device lacks an op. Only a CPU companion, if asked for, stands in.
struct MissingKernel : Error {
  using Error::Error;
};

// A kernel registered under this name takes a `Device&` and dispatches other ops. It serves every device that
// has no kernel of its own, so such a fusion is a port's choice.
constexpr const char* kComposed = "composed";

class KernelTable {
 public:
  using Kernel = void (*)(Device& device, const void* op);
  void add(const char* kernels, Kernel kernel);
  void run(Device& device, const char* name, const void* op) const;

 private:
  struct Entry {
    const char* kernels;
    Kernel kernel;
  };
  Kernel find(const char* kernels) const;

  static constexpr int kCapacity = 16;
  Entry entries_[kCapacity] = {};
  int count_ = 0;
};

template <class Op>
constinit inline KernelTable kernel_table;

template <class Op>
void dispatch(Device& device, const Op& op) {
  kernel_table<Op>.run(device, Op::kName, &op);
}

template <auto kKernel, class Target, class Op>
void add_kernel(const char* kernels, void (* /*signature*/)(Target&, const Op&)) {
  kernel_table<Op>.add(kernels, [](Device& device, const void* op) {
    kKernel(static_cast<Target&>(device), *static_cast<const Op*>(op));
  });
}

template <auto... kKernels>
bool add_kernels(const char* kernels) {
  (add_kernel<kKernels>(kernels, kKernels), ...);
  return true;
}

}  // namespace dlm
