// Takes the place of engine/cuda/backend.cu: the same device, which also tells the emulator where tensors
// are.

#include "engine/cuda/cuda.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/stream.h"

namespace dlm::emulator {
namespace {

class EmulatedCuda : public Cuda {
 public:
  using Cuda::Cuda;

  int64_t guard_bytes() const override { return kGuardBytes; }

  // The host drops a tensor while kernels that use it are still queued, so this too waits its turn.
  void mark_block(void* block, int64_t bytes, bool live) override {
    enqueue(stream(), Kind::kNote, [=] { live ? begin_tensor(block, bytes) : end_tensor(block); });
  }
};

std::unique_ptr<Device> open_emulator(const std::string& variant, const DeviceOptions& options) {
  return std::make_unique<EmulatedCuda>(variant, options);
}

const bool registered =
    add_backend({.kind = "cuda", .preference = -1, .list = list_gpus, .open = open_emulator});

}  // namespace
}  // namespace dlm::emulator
