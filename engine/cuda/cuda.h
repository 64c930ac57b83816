#pragma once

#include <cuda_runtime.h>

#include <map>
#include <memory>
#include <string>

#include "engine/cuda/discovery.h"
#include "engine/kernel_table.h"
#include "engine/tools/tally.h"

namespace dlm {

class Blas;
class UploadRing;

struct Blocks {
  int64_t x, y = 1, z = 1;
};
struct Threads {
  int x, y = 1, z = 1;
};
struct SharedBytes {
  size_t count;
};

// Throws unless the runtime call named `what` succeeded.
void check_cuda(cudaError_t status, const char* what);

// One NVIDIA GPU and one stream on it. Only `download` and `synchronize` wait for the stream to empty.
class Cuda : public Device {
 public:
  // `variant` is the GPU's number, or empty for the first usable one. A shape-only device needs no GPU:
  // without one, or with a tally, it takes the sizes of an H100.
  Cuda(const std::string& variant, const DeviceOptions& options);
  ~Cuda() override;

  std::string description() const override { return gpu_.description; }
  std::string identity() const override;
  // Whether there are bf16 tensor cores and cp.async.
  bool has_fast_bf16() const override { return gpu_.capability >= 80; }
  std::shared_ptr<void> allocate(int64_t bytes) final;
  void upload(void* target, const void* host, int64_t bytes) override;
  void download(void* host, const void* source, int64_t bytes) override;
  void zero(const View& view) override;
  void synchronize() override;
  std::function<double()> time(const std::function<void()>& work) override;  // between two events
  std::function<void()> record(const std::function<void()>& work) override;  // as a graph
  int64_t own_bytes() const override { return gpu_.gibibytes << 30; }
  int64_t spare_bytes(DType kept) const override;
  void begin_range(const char* op) override;
  void end_range() override;

  int capability() const { return gpu_.capability; }           // 75 for sm_75
  bool has_warpgroups() const { return gpu_.has_warpgroups; }  // Hopper's wgmma
  int multiprocessors() const { return gpu_.multiprocessors; }
  size_t shared_limit() const { return gpu_.shared_limit; }  // bytes a block
  cudaStream_t stream() const { return stream_.get(); }
  Blas& blas() { return *blas_; }  // not on a shape-only device

  // Queues a kernel. Does nothing for an empty grid. A shape-only device only checks the sizes.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Blocks blocks, Threads threads, SharedBytes shared,
              const Arguments&... arguments) {
    if (blocks.x == 0 || blocks.y == 0 || blocks.z == 0) return;
    check_limits(blocks, threads, shared);
    if (tally() != nullptr) tally()->note_launch();
    if (shape_only()) return;
    const cudaLaunchConfig_t config = prepare(reinterpret_cast<const void*>(kernel), blocks, threads, shared);
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), "a kernel launch");
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Blocks blocks, Threads threads, const Arguments&... arguments) {
    launch(kernel, blocks, threads, SharedBytes{0}, arguments...);
  }

  // A site with `count` variants. Calls work(0), unless the device's tuning names another. `site` tells apart
  // what may have different winners, as in "attention.dq.64". See engine/tools/tuning.h.
  void choose(const std::string& site, int count, const std::function<void(int variant)>& work);

  // For the cost model, where an op's launches do other work than its description says.
  void state(const Work& work) const {
    if (tally() != nullptr) tally()->state(work);
  }

 private:
  void check_limits(Blocks blocks, Threads threads, SharedBytes shared) const;
  cudaLaunchConfig_t prepare(const void* kernel, Blocks blocks, Threads threads, SharedBytes shared);

  GpuFacts gpu_;
  bool recording_ = false;
  std::map<const void*, size_t> shared_granted_;
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<UploadRing> uploads_;
  std::unique_ptr<Blas> blas_;
};

}  // namespace dlm
