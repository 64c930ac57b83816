#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <type_traits>

#include "engine/device.h"

// Values on their way between the host and a device.
namespace dlm {

// A large tensor passes in pieces that stay in the cache, so that no second copy of it is held.
constexpr int64_t kPieceValues = 1 << 19;
using TakeValues = std::function<void(std::span<const float>)>;

// These count the copy if the device has a tally, and leave it out if the device is shape-only.
void copy_to_device(Device& device, void* target, const void* host, int64_t bytes);
void copy_to_host(Device& device, void* host, const void* source, int64_t bytes);

// Calls `use` with a value of the type that holds one element. bf16 is held in a uint16_t.
template <class Use>
void with_element_type(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::kF32:
      return use(float{});
    case DType::kBf16:
    case DType::kPackedBf16:
      return use(uint16_t{});
    case DType::kF64:
      return use(double{});
    case DType::kI32:
      return use(int32_t{});
    case DType::kI64:
      return use(int64_t{});
    case DType::kPackedI8:
      return use(int8_t{});
  }
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, uint16_t>) {
    return to_bf16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<From, uint16_t>) {
    return static_cast<To>(from_bf16(value));
  } else {
    return static_cast<To>(value);
  }
}

// Between the host's values and the bytes that a tensor of `dtype` holds.
template <class T>
void encode(std::span<const T> values, DType dtype, void* bytes) {
  with_element_type(dtype, [&]<class Stored>(Stored) {
    auto* stored = static_cast<Stored*>(bytes);
#pragma omp simd
    for (size_t i = 0; i < values.size(); ++i) stored[i] = convert<Stored>(values[i]);
  });
}

template <class T>
void decode(const void* bytes, DType dtype, std::span<T> values) {
  with_element_type(dtype, [&]<class Stored>(Stored) {
    const auto* first = static_cast<const Stored*>(bytes);
    std::transform(first, first + values.size(), values.begin(), convert<T, Stored>);
  });
}

}  // namespace dlm
