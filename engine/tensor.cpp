#include "engine/tensor.h"

#include <algorithm>

#include "engine/memory/transfer.h"
#include "engine/tools/finite_watch.h"
#include "engine/tools/tally.h"

namespace dlm {
namespace {

bool is_dense(const View& view) { return view.stride == view.cols || view.rows <= 1; }

// Whether the host's values can be copied as they are. A shape-only device copies nothing.
template <class T>
bool needs_no_conversion(const Tensor& tensor) {
  bool same = false;
  with_element_type(tensor.dtype(), [&]<class Stored>(Stored) { same = std::is_same_v<Stored, T>; });
  return same || tensor.device().shape_only();
}

template <class T>
Tensor upload_as(DType dtype, Device& device, const std::vector<T>& values, int64_t cols) {
  Tensor tensor(device, static_cast<int64_t>(values.size()) / cols, cols, dtype);
  write<T>(tensor, values);
  return tensor;
}

}  // namespace

Tensor::Tensor(Device& device, int64_t rows, int64_t cols, DType dtype) : device_(&device) {
  dtype = device.storage(dtype);
  expect(rows >= 0 && cols >= 0 && (cols == 0 || rows < INT64_MAX / 16 / cols), "no tensor can be ", rows,
         " by ", cols);
  const int64_t bytes = rows * cols * size_of(dtype);
  block_ = {device.arena().take(bytes),
            [&device, bytes](void* block) { device.arena().give_back(block, bytes); }};
  view_ = {block_.get(), rows, cols, cols, dtype};
  if (FiniteWatch* watch = FiniteWatch::active()) watch->note_new(*this);
  if (device.tally() != nullptr) device.tally()->note_scratch(bytes);
}

Tensor Tensor::block(int64_t first_row, int64_t row_count, int64_t first_col, int64_t col_count) const {
  if (!*this) return {};
  expect(std::min({first_row, row_count, first_col, col_count}) >= 0 && first_row + row_count <= rows() &&
             first_col + col_count <= cols(),
         "a range lies outside its ", rows(), " by ", cols(), " tensor");
  Tensor part = *this;
  part.for_products_ = nullptr;
  part.view_ = view_.block(first_row, row_count, first_col, col_count);
  const Gradient::Region& whole = gradient_.region_;
  part.gradient_.region_ = {whole.first_row + first_row, row_count, whole.first_col + first_col, col_count};
  return part;
}

Tensor Tensor::detached() const {
  Tensor values = *this;
  values.gradient_ = {};
  return values;
}

Tensor Tensor::reshaped(int64_t rows, int64_t cols, int64_t first) const {
  expect(is_dense(view_) && first >= 0 && first + rows * cols <= size(), "cannot reshape this tensor");
  Tensor part = detached();
  part.for_products_ = nullptr;
  part.view_ = {static_cast<char*>(view_.data) + first * size_of(dtype()), rows, cols, cols, dtype()};
  return part;
}

Tensor empty_like(const Tensor& model) { return {model.device(), model.rows(), model.cols(), model.dtype()}; }

Tensor zeros(Device& device, int64_t rows, int64_t cols, DType dtype) {
  Tensor tensor(device, rows, cols, dtype);
  fill_zero(tensor);
  return tensor;
}

void fill_zero(const Tensor& tensor) {
  if (tensor) fill_zero(tensor.device(), tensor);
}

void fill_zero(Device& device, const View& view) {
  if (view.size() == 0) return;
  if (device.tally() != nullptr) device.tally()->note_memset(view);
  if (!device.shape_only()) device.zero(view);
}

template <class T>
void write(const Tensor& target, std::span<const T> values) {
  expect(is_dense(target) && target.size() == static_cast<int64_t>(values.size()), "write: ", values.size(),
         " values for a tensor of ", target.size());
  if (values.empty()) return;
  const View& view = target;
  if (needs_no_conversion<T>(target))
    return copy_to_device(target.device(), view.data, values.data(), view.bytes());
  std::vector<std::byte> stored(std::min(kPieceValues, target.size()) * size_of(view.dtype));
  for (int64_t first = 0; first < target.size(); first += kPieceValues) {
    const View part = target.reshaped(1, std::min(kPieceValues, target.size() - first), first);
    encode(values.subspan(first, part.cols), view.dtype, stored.data());
    copy_to_device(target.device(), part.data, stored.data(), part.bytes());
  }
}

template <class T>
std::vector<T> read(const Tensor& source) {
  expect(is_dense(source), "read: the tensor has gaps between its rows");
  std::vector<T> values(source.size());
  if (values.empty()) return values;
  const View& view = source;
  if (needs_no_conversion<T>(source)) {
    copy_to_host(source.device(), values.data(), view.data, view.bytes());
  } else {
    std::vector<std::byte> stored(view.bytes());
    copy_to_host(source.device(), stored.data(), view.data, view.bytes());
    decode<T>(stored.data(), view.dtype, values);
  }
  return values;
}

template void write(const Tensor&, std::span<const float>);
template void write(const Tensor&, std::span<const double>);
template void write(const Tensor&, std::span<const int32_t>);
template std::vector<float> read(const Tensor&);
template std::vector<double> read(const Tensor&);
template std::vector<int32_t> read(const Tensor&);

Tensor upload(Device& device, const std::vector<float>& values, int64_t cols) {
  return upload_as(DType::kF32, device, values, cols);
}

Tensor upload(Device& device, const std::vector<int32_t>& values, int64_t cols) {
  return upload_as(DType::kI32, device, values, cols);
}

void expect_shape(const char* what, const Tensor& tensor, int64_t rows, int64_t cols) {
  expect(!tensor || (tensor.rows() == rows && tensor.cols() == cols), what, " is ", tensor.rows(), " by ",
         tensor.cols(), ", not ", rows, " by ", cols);
}

void expect_shape(const char* what, const Tensor& tensor, int64_t rows, int64_t cols, DType dtype) {
  expect_shape(what, tensor, rows, cols);
  expect(!tensor || tensor.dtype() == tensor.device().storage(dtype), what, " has the wrong element type");
}

}  // namespace dlm
