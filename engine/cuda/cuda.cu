#include "engine/cuda/cuda.h"

#include <algorithm>
#include <climits>

#include "engine/cuda/blas.h"
#include "engine/cuda/upload_ring.h"
#include "engine/memory/limit.h"
#include "engine/tools/tuning.h"

// Some packagings of the Toolkit keep NVTX apart.
#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) (void)(name)
#define nvtxRangePop() (void)0
#endif

namespace dlm {

void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw Error(concat("CUDA: ", what, " failed: ", cudaGetErrorString(status)));
}

Cuda::Cuda(const std::string& variant, const DeviceOptions& options)
    : Device("cuda", options),
      gpu_(options.tally != nullptr ? GpuFacts() : choose_gpu(variant, options.shape_only)) {
  tuning = Tuning::everywhere(0);
  if (shape_only()) return;
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  stream_.reset(stream);
  uploads_ = std::make_unique<UploadRing>(stream);
  blas_ = std::make_unique<Blas>(*this);
}

Cuda::~Cuda() {
  if (stream_) cudaStreamSynchronize(stream());
}

// The memory decides what ops keep, and the multiprocessors how they split their sums.
std::string Cuda::identity() const {
  return concat(gpu_.name, " (sm_", gpu_.capability, ", ", gpu_.multiprocessors, " multiprocessors, ",
                gpu_.gibibytes, " GiB)");
}

std::shared_ptr<void> Cuda::allocate(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free = 0, total = 0;
    cudaMemGetInfo(&free, &total);
    throw OutOfMemory(concat("out of memory on ", gpu_.description, ": ", ceil_div(bytes, 1 << 20),
                             " MiB more were needed and ", free >> 20, " MiB are free"));
  }
  check_cuda(status, "cudaMalloc");
  return {memory, cudaFree};
}

void Cuda::upload(void* target, const void* host, int64_t bytes) {
  // A graph would read its place in the ring at each replay, long after the ring had come round.
  expect(!recording_, "an upload cannot be recorded for replay");
  uploads_->upload(target, host, bytes);
}

void Cuda::download(void* host, const void* source, int64_t bytes) {
  check_cuda(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDeviceToHost, stream()), "a copy to the host");
  synchronize();
}

void Cuda::zero(const View& view) {
  const int64_t element = size_of(view.dtype);
  if (view.stride == view.cols || view.rows == 1) {
    check_cuda(cudaMemsetAsync(view.data, 0, view.size() * element, stream()), "cudaMemset");
  } else {
    check_cuda(
        cudaMemset2DAsync(view.data, view.stride * element, 0, view.cols * element, view.rows, stream()),
        "cudaMemset2D");
  }
}

void Cuda::synchronize() {
  if (stream_) check_cuda(cudaStreamSynchronize(stream()), "queued work");
}

std::function<double()> Cuda::time(const std::function<void()>& work) {
  const auto new_event = [] {
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreate(&event), "cudaEventCreate");
    return std::shared_ptr<CUevent_st>(event, cudaEventDestroy);
  };
  const auto start = new_event(), end = new_event();
  check_cuda(cudaEventRecord(start.get(), stream()), "cudaEventRecord");
  work();
  check_cuda(cudaEventRecord(end.get(), stream()), "cudaEventRecord");
  return [start, end] {
    float milliseconds = 0;
    check_cuda(cudaEventSynchronize(end.get()), "queued work");
    check_cuda(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "cudaEventElapsedTime");
    return milliseconds / 1e3;
  };
}

std::function<void()> Cuda::record(const std::function<void()>& work) {
  if (tally() != nullptr) return tally()->record(work);
  if (shape_only() || arena().separates_tensors()) return {};  // cudaMalloc cannot be captured
  cudaGraph_t captured = nullptr;
  // Other threads, such as NCCL's, may go on calling the runtime.
  check_cuda(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  recording_ = true;
  try {
    work();
  } catch (...) {
    recording_ = false;
    if (cudaStreamEndCapture(stream(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  recording_ = false;
  check_cuda(cudaStreamEndCapture(stream(), &captured), "cudaStreamEndCapture");
  const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> graph(captured, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check_cuda(cudaGraphInstantiate(&executable, captured, 0), "cudaGraphInstantiate");
  return [this, owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
    check_cuda(cudaGraphLaunch(owned.get(), stream()), "cudaGraphLaunch");
  };
}

int64_t Cuda::spare_bytes(DType /*kept*/) const { return own_bytes() / 16; }

void Cuda::choose(const std::string& site, int count, const std::function<void(int)>& work) {
  count > 1 ? tuning->choose(site, count, work) : work(0);
}

void Cuda::begin_range(const char* op) { nvtxRangePushA(op); }
void Cuda::end_range() { nvtxRangePop(); }

void Cuda::check_limits(Blocks blocks, Threads threads, SharedBytes shared) const {
  expect(std::min({blocks.x, blocks.y, blocks.z}) > 0 && blocks.x <= INT_MAX &&
             std::max(blocks.y, blocks.z) <= 65535,
         "CUDA: a grid of ", blocks.x, " x ", blocks.y, " x ", blocks.z, " blocks is past the limits");
  expect(threads.x * threads.y * threads.z <= 1024 && shared.count <= gpu_.shared_limit, "CUDA: a block of ",
         threads.x * threads.y * threads.z, " threads and ", shared.count,
         " shared bytes is past the limits");
}

cudaLaunchConfig_t Cuda::prepare(const void* kernel, Blocks blocks, Threads threads, SharedBytes shared) {
  // A kernel must opt in before its static and dynamic shared memory together may pass 48 KiB.
  if (shared.count > 0 && shared.count > shared_granted_[kernel]) {
    const int bytes = static_cast<int>(shared.count);
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
               "a request for shared memory");
    shared_granted_[kernel] = shared.count;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks.x, blocks.y, blocks.z);
  config.blockDim = dim3(threads.x, threads.y, threads.z);
  config.dynamicSmemBytes = shared.count;
  config.stream = stream();
  return config;
}

}  // namespace dlm
