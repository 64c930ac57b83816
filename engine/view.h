#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define DLM_HOST_DEVICE __host__ __device__
#else
#define DLM_HOST_DEVICE
#endif

namespace dlm {

// kF64 exists only on the reference device, which keeps every real number in it. The last two are the layouts
// of ops/matmul/packed.h.
enum class DType : uint8_t { kF32, kBf16, kF64, kI32, kI64, kPackedBf16, kPackedI8 };

DLM_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype >= DType::kPackedBf16) return dtype == DType::kPackedI8 ? 1 : 2;
  return dtype == DType::kBf16 ? 2 : dtype == DType::kF32 || dtype == DType::kI32 ? 4 : 8;
}

DLM_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
DLM_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}

// bfloat16 is the upper half of a float.
DLM_HOST_DEVICE inline float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t{half} << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Rounds to nearest, ties to even.
DLM_HOST_DEVICE inline uint16_t to_bf16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// A row-major matrix in a device's memory, as a kernel sees it. It owns nothing. An optional operand that
// is absent converts to false.
struct View {
  void* data = nullptr;
  int64_t rows = 0, cols = 0;
  int64_t stride = 0;  // elements from one row to the next
  DType dtype = DType::kF32;
  bool add = false;  // an output that already holds a partial sum: add to it, do not overwrite it

  DLM_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  DLM_HOST_DEVICE int64_t size() const { return rows * cols; }
  DLM_HOST_DEVICE int64_t bytes() const { return size() * size_of(dtype); }

  template <class T>
  DLM_HOST_DEVICE T* row(int64_t r) const {
    return static_cast<T*>(data) + r * stride;
  }

  DLM_HOST_DEVICE View block(int64_t first_row, int64_t row_count, int64_t first_col,
                             int64_t col_count) const {
    if (data == nullptr) return {};
    char* first = static_cast<char*>(data) + (first_row * stride + first_col) * size_of(dtype);
    return {first, row_count, col_count, stride, dtype, add};
  }
  DLM_HOST_DEVICE View row_range(int64_t first, int64_t count) const { return block(first, count, 0, cols); }
  DLM_HOST_DEVICE View col_range(int64_t first, int64_t count) const { return block(0, rows, first, count); }

  // One element of an fp32 or bf16 view. `put` honours `add`.
  DLM_HOST_DEVICE float get(int64_t r, int64_t c = 0) const {
    return dtype == DType::kBf16 ? from_bf16(row<uint16_t>(r)[c]) : row<float>(r)[c];
  }
  DLM_HOST_DEVICE void put(int64_t r, int64_t c, float value) const {
    if (add) value += get(r, c);
    if (dtype == DType::kBf16) {
      row<uint16_t>(r)[c] = to_bf16(value);
    } else {
      row<float>(r)[c] = value;
    }
  }
  // One element of an int32 view.
  DLM_HOST_DEVICE int32_t& integer(int64_t r, int64_t c = 0) const { return row<int32_t>(r)[c]; }
};

// An operand's role in an op.
using In = View;     // read
using Out = View;    // overwritten
using InOut = View;  // read, then overwritten
using Accum = View;  // a gradient: overwritten or added to as `add` says, and absent when nothing needs it

}  // namespace dlm
