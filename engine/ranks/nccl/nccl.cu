// The sums of GPUs, on a stream of their own, so that they run beside the backward pass.

#include <dlfcn.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <exception>

#include "engine/cuda/cuda.h"
#include "engine/ranks/ranks.h"
#include "engine/tools/build_facts.h"

namespace dlm {
namespace {

// NCCL is opened at run time, so that one program starts on machines with it and without.
void* library() {
  static void* const handle = dlopen("libnccl.so.2", RTLD_NOW);
  return handle;
}
#define NCCL(function) reinterpret_cast<decltype(&(function))>(dlsym(library(), #function))

// NCCL's own struct has no name, and nvcc 13 crashes on a vector of those.
struct SharedId {
  ncclUniqueId id;
};

// A GPU's number depends on what its process is shown, and its UUID does not.
struct Uuid {
  char bytes[16];
  bool operator==(const Uuid&) const = default;
};

Uuid uuid_of(int ordinal) {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, ordinal), "cudaGetDeviceProperties");
  Uuid uuid{};
  std::memcpy(uuid.bytes, properties.uuid.bytes, sizeof uuid.bytes);
  return uuid;
}

// NCCL refuses two ranks on one GPU. Where Slurm has bound each task to its GPU, the others are out of a
// rank's reach, and NCCL may crash.
void expect_own_gpus(Ranks& ranks) {
  int own = 0, shown = 0;
  check_cuda(cudaGetDevice(&own), "cudaGetDevice");
  check_cuda(cudaGetDeviceCount(&shown), "cudaGetDeviceCount");
  const std::vector<Uuid> taken = ranks.gather_local(uuid_of(own));
  if (const int sharing = ranks.most(static_cast<int>(std::ranges::count(taken, uuid_of(own))));
      sharing > 1) {
    throw InputError(
        concat("each rank needs a GPU of its own, and ", sharing,
               " would share one; start no more ranks than a machine has GPUs, or use --device cpu"));
  }
  const bool is_bound = std::getenv("SLURM_GPUS_PER_TASK") || std::getenv("SLURM_NTASKS_PER_GPU") ||
                        std::getenv("SLURM_GPU_BIND") || std::getenv("SLURM_TRES_BIND");
  if (ranks.most(is_bound && shown < ranks.local_count()) > 0) {
    throw InputError(
        "Slurm hides the ranks' GPUs from each other, which can crash NCCL; ask for --gpus-per-node in place "
        "of "
        "--gpus-per-task, or add --gpu-bind=none");
  }
}

class NcclReducer : public Reducer {
 public:
  NcclReducer(Cuda& gpu, Ranks& ranks)
      : gpu_(gpu), ranks_(ranks), wait_(ranks, "the other ranks or their GPUs") {
    cudaStream_t stream = nullptr;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
    stream_.reset(stream);
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
    event_.reset(event);
    SharedId mine{};
    if (ranks.leads()) check(NCCL(ncclGetUniqueId)(&mine.id), "ncclGetUniqueId");
    const ncclUniqueId id = ranks.gather(mine).front().id;
    check(NCCL(ncclCommInitRank)(&communicator_, ranks.count(), id, ranks.rank()), "ncclCommInitRank");
  }

  // To end a communicator, even by ncclCommAbort, takes every rank. One that fails alone must go on to say
  // why, so it leaves this to the end of its process.
  ~NcclReducer() override {
    if (std::uncaught_exceptions() > 0) return;
    cudaStreamSynchronize(stream_.get());
    NCCL(ncclCommDestroy)(communicator_);
  }

  void start(const View& values) override {
    const ncclDataType_t type = values.dtype == DType::kI64   ? ncclInt64
                                : values.dtype == DType::kI32 ? ncclInt32
                                                              : ncclFloat32;
    order(gpu_.stream(), stream_.get());
    check(NCCL(ncclAllReduce)(values.data, values.data, values.size(), type, ncclSum, communicator_,
                              stream_.get()),
          "ncclAllReduce");
  }

  void finish() override {
    order(stream_.get(), gpu_.stream());
    ncclResult_t earlier = ncclSuccess;
    check(NCCL(ncclCommGetAsyncError)(communicator_, &earlier), "ncclCommGetAsyncError");
    check(earlier, "an earlier sum");
  }

 private:
  // No exception: to free the GPU's memory is to wait for its sums, which may now never end.
  void check(ncclResult_t status, const char* what) {
    if (status == ncclSuccess) return;
    ranks_.abandon(1, concat("NCCL: ", what, " failed: ", NCCL(ncclGetErrorString)(status),
                             " (NCCL_DEBUG=WARN says more)"));
  }

  // A wait takes the event as it stands, so one event serves every time.
  void order(cudaStream_t earlier, cudaStream_t later) {
    check_cuda(cudaEventRecord(event_.get(), earlier), "cudaEventRecord");
    check_cuda(cudaStreamWaitEvent(later, event_.get(), 0), "cudaStreamWaitEvent");
  }

  Cuda& gpu_;
  Ranks& ranks_;
  Ranks::Wait wait_;  // while sums may be queued, any call to the driver can block on another rank
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
  ncclComm_t communicator_ = nullptr;
};

std::unique_ptr<Reducer> make_reducer(Device& device, Ranks& ranks) {
  if (library() == nullptr)
    throw InputError(
        "several GPUs need NCCL, and libnccl.so.2 did not load: add its folder to LD_LIBRARY_PATH");
  expect_own_gpus(ranks);
  return std::make_unique<NcclReducer>(static_cast<Cuda&>(device), ranks);
}

std::string version() {
  if (library() == nullptr) return "not found";
  int code = 0;
  NCCL(ncclGetVersion)(&code);
  return concat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

const bool registered = add_reducer("cuda", make_reducer) && add_library("nccl", version);

}  // namespace
}  // namespace dlm
