#pragma once

#include <vector>

#include "engine/tensor.h"

namespace dlm {

// Small tensors that lie end to end, so that they cross between the host and the device in one copy. A parcel
// that runs out of room takes a larger block, and another copy, until it is cleared.
class Parcel {
 public:
  explicit Parcel(Device& device, int64_t elements = 1024) : device_(device), first_room_(4 * elements) {}

  // The tensor holds these values once the parcel is sent. T: float or int32_t.
  template <class T>
  Tensor add(const std::vector<T>& values, int64_t cols = 1);
  void send();

  // A tensor for a kernel to fill, whole. Once the parcel is received, `values` gives it or any block of it.
  Tensor reserve(int64_t rows, int64_t cols, DType dtype = DType::kF32);
  void receive();
  template <class T>
  std::vector<T> values(const Tensor& part) const;

  // Its tensors' memory then goes to the next ones.
  void clear();
  // Each tensor's address and shape.
  const std::vector<int64_t>& layout() const { return layout_; }

 private:
  struct Block {
    Tensor memory;
    std::vector<std::byte> host;  // as many bytes as are in use
  };

  Device& device_;
  int64_t first_room_;  // bytes
  std::vector<Block> blocks_;
  std::vector<int64_t> layout_;
};

}  // namespace dlm
