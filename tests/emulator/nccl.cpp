// NCCL's stand-in, between processes that map one file. It holds its callers to the rules of NCCL's guide,
// and takes the guide at its word that a sum has no fixed order. Like the real one, it waits for ever for a
// lost rank.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>

#include "engine/ranks/mailboxes.h"
#include "tests/emulator/capture.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"

using namespace dlm;
using namespace dlm::emulator;

// Never freed, so that a late use is caught.
struct ncclComm {
  Mailboxes mailboxes, farewells;
  int count, device;
  bool is_open = true;
  int64_t queued_sums = 0;

  template <class T>
  std::vector<T> gather(const T* mine, size_t size = 1) {
    std::vector<T> all(size * count);
    mailboxes.all_gather(mine, all.data(), size * sizeof(T));
    return all;
  }
};

namespace {

template <class... Parts>
ncclResult_t refuse(ncclResult_t error, const Parts&... why) {
  report(concat(why...));
  return error;
}

ncclComm& opened(ncclComm_t communicator) {
  if (!communicator->is_open) fault("a communicator is used after its end");
  return *communicator;
}

struct Call {
  size_t count;
  ncclDataType_t type;
  uint32_t seed;
};

// Every rank gets the same result, from an order that is new for each run of 64 elements.
template <class T>
void sum(ncclComm& communicator, const void* from, void* to, size_t count, uint32_t seed) {
  check_device_range("a sum's source", from, count * sizeof(T));
  check_device_range("a sum's destination", to, count * sizeof(T));
  const std::vector<T> all = communicator.gather(static_cast<const T*>(from), count);
  std::vector<int> order(communicator.count);
  std::iota(order.begin(), order.end(), 0);
  std::minstd_rand random(seed);
  for (size_t i = 0; i < count; ++i) {
    if (i % 64 == 0) std::shuffle(order.begin(), order.end(), random);
    T total = 0;
    for (const int rank : order) total += all[rank * count + i];
    static_cast<T*>(to)[i] = total;
  }
}

void run_sum(ncclComm& communicator, const void* from, void* to, size_t count, ncclDataType_t type) {
  if (!communicator.is_open) return;
  const Call mine{count, type, std::random_device()()};
  const std::vector<Call> calls = communicator.gather(&mine);
  for (const Call& call : calls) {
    if (call.count != count || call.type != type)
      fault("the ranks' collectives differ: ", count, " elements here and ", call.count,
            " there, or their type");
  }
  const auto of_type = type == ncclFloat32 ? sum<float> : type == ncclInt64 ? sum<uint64_t> : sum<uint32_t>;
  of_type(communicator, from, to, count, calls.front().seed);
  --communicator.queued_sums;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "system error" : "invalid usage";
}

ncclResult_t ncclGetVersion(int* version) {
  *version = 0;
  return ncclSuccess;
}

// The id names a file, which is gone once its ranks have met.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::snprintf(id->internal, sizeof id->internal, "/tmp/dlm-nccl-XXXXXX");
  const int file = mkstemp(id->internal);
  return file >= 0 && close(file) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int count, ncclUniqueId id, int rank) {
  if (rank < 0 || rank >= count) return refuse(ncclInvalidArgument, "rank ", rank, " of ", count);
  if (refuse_while_capturing("ncclCommInitRank") != cudaSuccess) return ncclUnhandledCudaError;
  const int file = open(id.internal, O_RDWR);
  if (file < 0) return refuse(ncclSystemError, "an id that is stale, or not from ncclGetUniqueId");
  const size_t half = Mailboxes::bytes_for(count), bytes = 2 * half;
  void* shared = ftruncate(file, static_cast<off_t>(bytes)) == 0
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                     : MAP_FAILED;
  close(file);
  if (shared == MAP_FAILED) return ncclSystemError;
  static auto& all = *new std::deque<ncclComm>;
  ncclComm& made = all.emplace_back(ncclComm{
      {shared, rank, count}, {static_cast<char*>(shared) + half, rank, count}, count, current_device});
  const int gpu = current_gpu().number;
  const std::vector<int> gpus = made.gather(&gpu);
  unlink(id.internal);
  if (std::count(gpus.begin(), gpus.end(), gpu) > 1)
    return refuse(ncclInvalidUsage, "two ranks are on GPU ", gpu);
  *communicator = &made;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* result) {
  opened(communicator);
  return *result = ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  if (communicator->queued_sums > 0) fault("a communicator is destroyed while its sums are queued");
  return ncclCommAbort(communicator);
}

// It waits for every rank, as the real one does without cuMem host allocations.
ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  opened(communicator).is_open = false;
  std::string all(communicator->count, ' ');
  communicator->farewells.all_gather(" ", all.data(), 1);
  return ncclSuccess;
}

// A sum runs as late as its stream allows, or in reverse order as early: a missing wait shows in one of the
// two.
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  if (current_device != opened(communicator).device)
    return refuse(ncclInvalidUsage, "a sum on GPU ", current_device, " with another GPU's communicator");
  const intptr_t apart = std::abs(reinterpret_cast<intptr_t>(from) - reinterpret_cast<intptr_t>(to));
  if (apart != 0 && static_cast<size_t>(apart) < count * (type == ncclInt64 ? 8 : 4))
    fault("a sum's source and destination overlap, and are not the same");
  const auto prepare = [=]() -> Work {
    ++opened(communicator).queued_sums;
    return [=] { run_sum(*communicator, from, to, count, type); };
  };
  if (enqueue(stream, {Kind::kSum, prepare, concat(count)}) != cudaSuccess) return ncclUnhandledCudaError;
  if (settings().reverse) run_until(*stream, stream->queued());
  return ncclSuccess;
}

void* open_emulated_nccl(const char* /*file*/, int /*flags*/) {
#define ENTRY(function) \
  { #function, reinterpret_cast < void*>(function) }
  static std::map<std::string, void*> functions = {
      ENTRY(ncclGetErrorString),    ENTRY(ncclGetVersion),  ENTRY(ncclGetUniqueId), ENTRY(ncclCommInitRank),
      ENTRY(ncclCommGetAsyncError), ENTRY(ncclCommDestroy), ENTRY(ncclCommAbort),   ENTRY(ncclAllReduce)};
  return std::getenv("DLM_EMULATE_NO_NCCL") == nullptr ? &functions : nullptr;
}

void* find_in_emulated_nccl(void* library, const char* name) {
  return static_cast<std::map<std::string, void*>*>(library)->at(name);
}
