#pragma once

#include <span>
#include <vector>

#include "engine/view.h"

// The dense algebra that tables need, on the host. No bit depends on the thread count.
namespace dlm {

struct Matrix {
  Matrix(int64_t row_count, int64_t col_count, std::vector<float> numbers = {})
      : rows(row_count), cols(col_count), values(std::move(numbers)) {
    values.resize(rows * cols);
  }

  std::span<float> row(int64_t r) { return std::span(values).subspan(r * cols, cols); }
  std::span<const float> row(int64_t r) const { return std::span(values).subspan(r * cols, cols); }
  View view() const { return view_of(values, cols); }
  Matrix select(std::span<const int64_t> chosen_rows) const;

  static View view_of(const std::vector<float>& values, int64_t cols) {
    return {const_cast<float*>(values.data()), std::ssize(values) / cols, cols, cols};
  }

  int64_t rows, cols;
  std::vector<float> values;
};

float dot(std::span<const float> a, std::span<const float> b);
// y += factor·x
void add_scaled(std::span<float> y, float factor, std::span<const float> x);
// A row of zeros stays as it is.
void set_norm(std::span<float> row, float norm);
// a·bᵀ
Matrix dot_products(const View& a, const View& b);

// With x = U·Σ·Vᵀ: the first `count` columns of V·Σ^power, as rows. Each is signed so that its largest
// element is positive, and is zero if it lies beyond x's rank.
Matrix principal_axes(const Matrix& x, int64_t count, double power = 0);

}  // namespace dlm
