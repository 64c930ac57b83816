#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/device.h"
#include "engine/view.h"

namespace dlm {

class Tensor;

// The gradient of a tensor, or of a part of one. It does not keep the tensor's values alive, so a backward
// closure that holds only this lets them go. Its memory is taken at the first write.
class Gradient {
 public:
  explicit operator bool() const { return slot_ != nullptr; }

  // Where a backward kernel puts its contribution. Absent if this gradient is not wanted.
  Accum accumulate() const;
  // The sum so far, zero where nothing was written.
  Tensor peek() const;
  // The same, for the op that produced the tensor: the memory goes back when the result is dropped.
  Tensor take() const;
  // Makes `values` the gradient without a copy, if nothing has been written and the layout is the same.
  bool adopt(const Tensor& values) const;
  // Starts the whole gradient again at zero, without a pass over its memory: the next write overwrites.
  void forget() const;

 private:
  friend class Tensor;
  struct Slot;
  struct Region {
    int64_t first_row, rows, first_col, cols;
  };
  std::shared_ptr<Slot> slot_;
  Region region_{};
};

// A handle to a matrix in a device's arena. The block goes back when its last handle is dropped. Every
// tensor has two axes: a batch is its sequences' rows, one after another, with no padding.
class Tensor {
 public:
  Tensor() = default;
  // Uninitialised.
  Tensor(Device& device, int64_t rows, int64_t cols, DType dtype = DType::kF32);

  explicit operator bool() const { return static_cast<bool>(view_); }
  operator const View&() const { return view_; }
  const View& view() const { return view_; }
  Device& device() const { return *device_; }
  int64_t rows() const { return view_.rows; }
  int64_t cols() const { return view_.cols; }
  int64_t size() const { return view_.size(); }
  DType dtype() const { return view_.dtype; }

  // These share the values and the gradient.
  Tensor row_range(int64_t first, int64_t count) const { return block(first, count, 0, cols()); }
  Tensor col_range(int64_t first, int64_t count) const { return block(0, rows(), first, count); }
  // These share the values alone. `reshaped` takes rows·cols elements of a dense tensor, from `first` on.
  Tensor detached() const;
  Tensor reshaped(int64_t rows, int64_t cols, int64_t first = 0) const;

  const Gradient& gradient() const { return gradient_; }
  // Gives this tensor a gradient of its own shape and type.
  Gradient track();
  // Gives it one that is added to `buffer`, as a parameter's is.
  void track_into(const Tensor& buffer);

  // A weight may carry a copy in another form, which products then take in its place. Its parts do not.
  const View& for_products() const { return for_products_ ? for_products_->view_ : view_; }
  void set_for_products(const Tensor& copy) { for_products_ = std::make_shared<const Tensor>(copy); }
  // Gives back the memory of a weight that only products read. It keeps its shape and that copy.
  void drop_values() {
    block_ = nullptr;
    view_.data = nullptr;
  }

 private:
  friend class Parcel;
  Tensor block(int64_t first_row, int64_t row_count, int64_t first_col, int64_t col_count) const;

  View view_;
  Device* device_ = nullptr;
  std::shared_ptr<void> block_;
  std::shared_ptr<const Tensor> for_products_;
  Gradient gradient_;
};

Tensor empty_like(const Tensor& model);
Tensor zeros(Device& device, int64_t rows, int64_t cols, DType dtype = DType::kF32);
void fill_zero(const Tensor& tensor);
void fill_zero(Device& device, const View& view);

// Copies between the host and dense tensors, converting real numbers to and from the tensor's type.
// T: float, double or int32_t. A shape-only device reads as zeros.
template <class T>
void write(const Tensor& target, std::span<const T> values);
template <class T>
std::vector<T> read(const Tensor& source);

Tensor upload(Device& device, const std::vector<float>& values, int64_t cols = 1);
Tensor upload(Device& device, const std::vector<int32_t>& values, int64_t cols = 1);

// `what` names the op and the operand. An absent tensor passes.
void expect_shape(const char* what, const Tensor& tensor, int64_t rows, int64_t cols);
void expect_shape(const char* what, const Tensor& tensor, int64_t rows, int64_t cols, DType dtype);

}  // namespace dlm
