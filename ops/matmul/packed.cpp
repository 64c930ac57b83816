#include "ops/matmul/packed.h"

#include <algorithm>
#include <cmath>

#include "engine/cpu/cpu.h"
#include "engine/memory/transfer.h"

namespace dlm {
namespace {

constexpr int64_t kWord = 4;

// `write_row(values, bytes)` gives each row as it is before the transposition.
template <class WriteRow>
Tensor in_panels(Device& device, std::span<const float> weight, int64_t depth, int64_t cols, DType dtype,
                 const WriteRow& write_row) {
  if (depth % 32 != 0) return {};
  const Tensor result(device, std::ssize(weight) / depth, cols, dtype);
  dynamic_cast<Cpu&>(device).for_rows(
      ceil_div(result.rows(), kPackedRows), kPackedRows * depth, [&](int64_t n) {
        const int64_t first = n * kPackedRows;
        const View rows = result.view().row_range(first, std::min(kPackedRows, result.rows() - first));
        for (int64_t r = 0; r < rows.rows; ++r)
          write_row(&weight[(first + r) * depth], static_cast<int8_t*>(rows.row_range(r, 1).data));
        if (rows.rows < kPackedRows) return;
        std::vector<int8_t> plain(rows.row<int8_t>(0), rows.row<int8_t>(0) + rows.bytes());
        pack_panel({plain.data(), rows.rows, cols, cols, dtype}, rows.data);
      });
  return result;
}

}  // namespace

void pack_panel(const View& rows, void* panel) {
  const int64_t count = rows.rows, row_bytes = rows.cols * size_of(rows.dtype);
  if (count < kPackedRows) std::memset(panel, 0, row_bytes * kPackedRows);
  const auto* source = static_cast<const char*>(rows.data);
  for (int64_t k = 0; k < row_bytes; k += kWord) {
#pragma GCC unroll 8
    for (int64_t r = 0; r < count; ++r)
      std::memcpy(static_cast<char*>(panel) + k * kPackedRows + r * kWord, source + r * row_bytes + k, kWord);
  }
}

Tensor packed(Device& device, std::span<const float> weight, int64_t depth) {
  return in_panels(
      device, weight, depth, depth, DType::kPackedBf16,
      [depth](const float* values, int8_t* bytes) { encode(std::span(values, depth), DType::kBf16, bytes); });
}

Tensor quantised(Device& device, std::span<const float> weight, int64_t depth) {
  const auto write_row = [depth](const float* values, int8_t* bytes) {
    constexpr float kRounder = 0x1.8p23f;  // a sum with it has no fraction
    float largest = 1e-30f, errors = 0, squares = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t k = 0; k < depth; ++k) largest = std::max(largest, std::abs(values[k]));
    const float steps = 127 / largest;
    // The scale is then fitted to the integers, by least squares.
#pragma omp simd reduction(+ : errors, squares)
    for (int64_t k = 0; k < depth; ++k) {
      const float exact = values[k] * steps, rounded = exact + kRounder - kRounder;
      bytes[k] = static_cast<int8_t>(rounded);
      errors += (exact - rounded) * rounded;
      squares += rounded * rounded;
    }
    const float scale = (1 + errors / std::max(squares, 1.f)) / steps;
    std::memcpy(bytes + depth, &scale, sizeof scale);
  };
  return in_panels(device, weight, depth, depth + kWord, DType::kPackedI8, write_row);
}

}  // namespace dlm
