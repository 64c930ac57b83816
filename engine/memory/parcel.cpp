#include "engine/memory/parcel.h"

#include "engine/memory/transfer.h"

namespace dlm {

Tensor Parcel::reserve(int64_t rows, int64_t cols, DType dtype) {
  dtype = device_.storage(dtype);
  const int64_t bytes = rows * cols * size_of(dtype);
  const auto next_offset = [&] { return round_up(std::ssize(blocks_.back().host), size_of(dtype)); };
  if (blocks_.empty() || next_offset() + bytes >= blocks_.back().memory.view().bytes()) {
    int64_t wanted = bytes;
    for (const Block& block : blocks_) wanted += std::ssize(block.host);
    blocks_.push_back({Tensor(device_, 1, std::max(first_room_, 2 * wanted) / 4 + 1, DType::kI32)});
  }
  const int64_t offset = next_offset();
  blocks_.back().host.resize(offset + bytes);
  Tensor part = blocks_.back().memory;
  part.view_ = {static_cast<std::byte*>(part.view_.data) + offset, rows, cols, cols, dtype};
  layout_.insert(layout_.end(), {reinterpret_cast<intptr_t>(part.view_.data), rows, cols});
  return part;
}

template <class T>
Tensor Parcel::add(const std::vector<T>& values, int64_t cols) {
  expect(std::ssize(values) % cols == 0, "parcel: ", values.size(), " values do not fill rows of ", cols);
  Tensor part =
      reserve(std::ssize(values) / cols, cols, std::is_same_v<T, float> ? DType::kF32 : DType::kI32);
  std::vector<std::byte>& host = blocks_.back().host;
  encode<T>(values, part.dtype(), host.data() + (std::ssize(host) - part.view().bytes()));
  return part;
}

void Parcel::send() {
  for (const auto& [memory, host] : blocks_)
    copy_to_device(device_, memory.view().data, host.data(), std::ssize(host));
}

void Parcel::receive() {
  for (auto& [memory, host] : blocks_)
    copy_to_host(device_, host.data(), memory.view().data, std::ssize(host));
}

template <class T>
std::vector<T> Parcel::values(const Tensor& part) const {
  std::vector<T> values(part.size());
  if (values.empty()) return values;
  const auto block =
      std::ranges::find(blocks_, part.block_, [](const Block& own) { return own.memory.block_; });
  expect(block != blocks_.end(), "parcel: this tensor is not one of its own");
  const std::byte* first = block->host.data() + (static_cast<std::byte*>(part.view().data) -
                                                 static_cast<std::byte*>(part.block_.get()));
  for (int64_t r = 0; r < part.rows(); ++r) {
    decode(first + r * part.view().stride * size_of(part.dtype()), part.dtype(),
           std::span(values).subspan(r * part.cols(), part.cols()));
  }
  return values;
}

void Parcel::clear() {
  layout_.clear();
  if (blocks_.empty()) return;
  blocks_.erase(blocks_.begin(), blocks_.end() - 1);
  blocks_.back().host.clear();
}

template Tensor Parcel::add(const std::vector<float>&, int64_t);
template Tensor Parcel::add(const std::vector<int32_t>&, int64_t);
template std::vector<float> Parcel::values(const Tensor&) const;
template std::vector<int32_t> Parcel::values(const Tensor&) const;

}  // namespace dlm
