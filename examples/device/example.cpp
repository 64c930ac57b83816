// The least that a device can be: memory of its own, and two kernels. docs/porting.md goes through it.
//
//   make port PORT=examples/device
//   build/port/device/dlm train ar-tiny --device example --cpu-fallback --steps 3 --out run
#include <cstdlib>

#include "engine/kernel_table.h"
#include "ops/copy/copy.h"
#include "ops/rope/rope.h"

namespace dlm {
namespace {

// This device's addresses have a bit set that no address of the host has, so the host crashes if it follows
// one, as it would with a GPU's. Only the code in this file can translate them.
void* translate(const void* address) {
  constexpr uintptr_t kDeviceBit = uintptr_t{1} << 54;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) ^ kDeviceBit);
}

View inside(View view) {
  view.data = translate(view.data);
  return view;
}

class ExampleDevice final : public Device {
 public:
  ExampleDevice(const DeviceOptions& options, bool is_faulty)
      : Device("example", options), faulty(is_faulty) {}

  std::string description() const override { return "an example of a port"; }
  bool has_fast_bf16() const override { return false; }

  std::shared_ptr<void> allocate(int64_t bytes) override {
    void* memory = std::aligned_alloc(Arena::kAlignment, bytes);
    if (memory == nullptr) throw InputError(concat("the example device has no ", bytes, " bytes to spare"));
    return {translate(memory), [](void* address) { std::free(translate(address)); }};
  }

  void upload(void* target, const void* host, int64_t bytes) override {
    std::memcpy(translate(target), host, bytes);
  }

  void download(void* host, const void* source, int64_t bytes) override {
    std::memcpy(host, translate(source), bytes);
  }

  void zero(const View& view) override {
    for (int64_t r = 0; r < view.rows; ++r)
      std::memset(translate(view.row_range(r, 1).data), 0, view.cols * size_of(view.dtype));
  }

  // Stands for a kernel launch: a thread for each element.
  template <class Body>
  void launch(int64_t rows, int64_t cols, const Body& body) const {
    if (shape_only()) return;
    for (int64_t i = 0; i < rows * cols; ++i) body(i / cols, i % cols);
  }

  const bool faulty;  // example:faulty has a bug, to show how one is found
};

// `get` and `put` see to strides, bf16 and `add`.
void copy(ExampleDevice& device, const Copy& op) {
  const View x = inside(op.x), y = inside(op.y);
  device.launch(op.y.rows, op.y.cols, [&](int64_t r, int64_t c) { y.put(r, c, op.scale * x.get(r, c)); });
}

void rotate(ExampleDevice& device, const Rope& op) {
  const View x = inside(op.x), positions = inside(op.positions), table = inside(op.table);
  const int64_t half = table.cols / 2;
  const float direction = device.faulty ? 1 : op.direction;
  device.launch(x.rows, x.cols / 2, [&](int64_t r, int64_t pair) {
    const int64_t i = pair % half, c = pair / half * table.cols + i, position = positions.integer(r);
    const float cosine = table.get(position, i), sine = direction * table.get(position, half + i);
    const float a = x.get(r, c), b = x.get(r, c + half);
    x.put(r, c, a * cosine - b * sine);
    x.put(r, c + half, a * sine + b * cosine);
  });
}

std::vector<DeviceListing> list() {
  return {{"example", "an example of a port"}, {"example:faulty", "the same, with a bug in its rope kernel"}};
}

std::unique_ptr<Device> open(const std::string& variant, const DeviceOptions& options) {
  if (!variant.empty() && variant != "faulty")
    throw InputError(concat("--device example:", variant, ": the only variant is faulty"));
  return std::make_unique<ExampleDevice>(options, variant == "faulty");
}

const bool registered = add_backend({.kind = "example", .preference = -1, .list = list, .open = open}) &&
                        add_kernels<copy, rotate>("example");

}  // namespace
}  // namespace dlm
