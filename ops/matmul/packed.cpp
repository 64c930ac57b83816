#include "ops/matmul/packed.h"

#include <algorithm>
#include <cmath>

namespace dlm {
namespace {

constexpr int64_t kWord = 4;

// `write_row(r, bytes)` gives each row as it is before the transposition.
template <class WriteRow>
Tensor in_panels(const Tensor& weight, int64_t cols, DType dtype, const WriteRow& write_row) {
  if (weight.cols() % 32 != 0) return {};
  const Tensor result(weight.device(), weight.rows(), cols, dtype);
#pragma omp parallel for
  for (int64_t first = 0; first < weight.rows(); first += kPackedRows) {
    View rows = result.view().row_range(first, std::min(kPackedRows, weight.rows() - first));
    for (int64_t r = 0; r < rows.rows; ++r)
      write_row(first + r, static_cast<int8_t*>(rows.row_range(r, 1).data));
    if (rows.rows < kPackedRows) continue;
    auto* panel = static_cast<int8_t*>(rows.data);
    std::vector<int8_t> copy(panel, panel + rows.bytes());
    rows.data = copy.data();
    pack_panel(rows, panel);
  }
  return result;
}

}  // namespace

void pack_panel(const View& rows, void* panel) {
  const int64_t words = rows.cols * size_of(rows.dtype) / kWord;
  if (rows.rows < kPackedRows) std::memset(panel, 0, words * kPackedRows * kWord);
  for (int64_t r = 0; r < rows.rows; ++r) {
    const auto* row = static_cast<const char*>(rows.row_range(r, 1).data);
    for (int64_t k = 0; k < words; ++k)
      std::memcpy(static_cast<char*>(panel) + (k * kPackedRows + r) * kWord, row + k * kWord, kWord);
  }
}

Tensor packed(const Tensor& weight) {
  return in_panels(weight, weight.cols(), DType::kPackedBf16, [&](int64_t r, int8_t* bytes) {
    std::memcpy(bytes, weight.view().row<uint16_t>(r), weight.cols() * sizeof(uint16_t));
  });
}

Tensor quantised(const Tensor& weight) {
  const int64_t depth = weight.cols();
  return in_panels(weight, depth + kWord, DType::kPackedI8, [&](int64_t r, int8_t* bytes) {
    const float* values = weight.view().row<float>(r);
    float largest = 0;
    for (int64_t k = 0; k < depth; ++k) largest = std::max(largest, std::abs(values[k]));
    // The scale is then fitted to the integers, by least squares.
    double products = 0, squares = 0;
    for (int64_t k = 0; k < depth; ++k) {
      bytes[k] = static_cast<int8_t>(std::lrint(largest > 0 ? 127 * (values[k] / largest) : 0));
      products += double{values[k]} * bytes[k];
      squares += bytes[k] * bytes[k];
    }
    for (int64_t k = 0; k < depth; k += kWord) std::swap(bytes[k + 1], bytes[k + 2]);
    const auto scale = static_cast<float>(products / std::max(squares, 1.0));
    std::memcpy(bytes + depth, &scale, sizeof scale);
  });
}

}  // namespace dlm
