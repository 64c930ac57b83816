#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/error.h"
#include "engine/memory/arena.h"
#include "engine/view.h"

namespace dlm {

class Profiler;
class Tally;
struct Tuning;

struct DeviceOptions {
  int threads = 0;          // 0: as many as the machine gives us
  bool shape_only = false;  // take blocks from the arena as a real run would, but touch none of them
  bool tf32 = false;        // let fp32 matmuls round their operands to TF32, where the device can
  Tally* tally = nullptr;   // counts a shape-only device's work
};

// What a port implements, besides its kernels. Work is done in the order it was asked for, and may still
// be running when a call returns. A shape-only device is never asked to allocate, copy or zero.
class Device {
 public:
  // `kernels` is the name that this device's kernels have in the ops' tables.
  Device(const char* kernels, const DeviceOptions& options) : kernels_(kernels), options_(options) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  virtual std::string description() const = 0;
  // All that a result's bits depend on, and nothing else, such as the number of threads.
  virtual std::string identity() const { return description(); }
  virtual bool has_fast_bf16() const = 0;
  // Whether its Matmul also takes the copies of a weight that ops/matmul/packed.h makes.
  virtual bool takes_packed_weights() const { return false; }

  // Aligned to Arena::kAlignment. Only the arena calls this.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;
  // The host's buffer may be reused as soon as this returns.
  virtual void upload(void* target, const void* host, int64_t bytes) = 0;
  // Waits for all earlier work.
  virtual void download(void* host, const void* source, int64_t bytes) = 0;
  virtual void zero(const View& view) = 0;
  virtual void synchronize() {}

  // Queues `work`. The result waits for it, and gives the seconds that it took.
  virtual std::function<double()> time(const std::function<void()>& work);
  // Notes what `work` queues, and runs none of it. The result queues it all, whenever it is called. A device
  // that cannot do so calls nothing and returns nothing. `work` copies nothing to or from the host.
  virtual std::function<void()> record(const std::function<void()>& /*work*/) { return {}; }
  // The memory of an accelerator, all of which a run may take. 0 for a device that works in the host's.
  virtual int64_t own_bytes() const { return 0; }
  // How much an op may keep for its backward pass, of what it could also compute again.
  virtual int64_t spare_bytes(DType /*kept*/) const { return 0; }

  // For tools: the range around each op, and which of the arena's bytes belong to a tensor.
  virtual void begin_range(const char* /*op*/) {}
  virtual void end_range() {}
  virtual void mark_block(void* /*block*/, int64_t /*bytes*/, bool /*live*/) {}
  // Bytes that the arena leaves unused after each tensor, so that a tool can see an overrun.
  virtual int64_t guard_bytes() const { return 0; }

  // The type in which this device keeps values of `dtype`.
  virtual DType storage(DType dtype) const { return dtype; }

  const char* kernels() const { return kernels_; }
  const DeviceOptions& options() const { return options_; }
  bool shape_only() const { return options_.shape_only; }
  Tally* tally() const { return options_.tally; }
  Arena& arena() { return arena_; }

  Profiler* profiler = nullptr;
  std::shared_ptr<Tuning> tuning;  // which variants its kernels take; without one, the defaults

 private:
  const char* kernels_;
  DeviceOptions options_;
  Arena arena_{*this};
};

struct DeviceListing {
  std::string name;  // as --device takes it
  std::string description;
  bool usable = true;  // if not, the description says why
};

// A kind of device. Its names are "kind" and "kind:variant".
struct Backend {
  const char* kind;
  int preference;  // "auto" opens the usable kind with the highest; a negative one is never chosen
  std::vector<DeviceListing> (*list)();
  std::unique_ptr<Device> (*open)(const std::string& variant, const DeviceOptions& options);
};

bool add_backend(const Backend& backend);
std::vector<DeviceListing> list_devices();
std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options = {});

}  // namespace dlm
