#include "data/embeddings/matrix.h"

// No bit may depend on the number of threads, or on the size of the processor's caches.
#define EIGEN_DONT_PARALLELIZE
#define EIGEN_NO_CPUID
#include <algorithm>
#include <cmath>
#include <eigen3/Eigen/Eigenvalues>

#include "engine/device.h"
#include "engine/kernel_table.h"
#include "ops/matmul/matmul.h"

namespace dlm {

Matrix Matrix::select(std::span<const int64_t> chosen_rows) const {
  Matrix chosen(std::ssize(chosen_rows), cols);
  for (int64_t i = 0; i < chosen.rows; ++i) std::ranges::copy(row(chosen_rows[i]), chosen.row(i).begin());
  return chosen;
}

// The lanes fix the order of the sum, and let the compiler use vectors.
float dot(std::span<const float> a, std::span<const float> b) {
  constexpr size_t kLanes = 16;
  float lanes[kLanes] = {}, sum = 0;
  size_t i = 0;
  for (; i + kLanes <= a.size(); i += kLanes) {
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < a.size(); ++i) sum += a[i] * b[i];
  for (size_t lane = 0; lane < 4; ++lane)
    sum += (lanes[lane] + lanes[lane + 4]) + (lanes[lane + 8] + lanes[lane + 12]);
  return sum;
}

void add_scaled(std::span<float> y, float factor, std::span<const float> x) {
#pragma omp simd
  for (size_t i = 0; i < y.size(); ++i) y[i] += factor * x[i];
}

void set_norm(std::span<float> row, float norm) {
  const float length = std::sqrt(dot(row, row));
  for (float& value : row) value = length > 0 ? value * (norm / length) : 0;
}

Matrix dot_products(const View& a, const View& b) {
  Matrix y(a.rows, b.rows);
  dispatch(*open_device("cpu"), Matmul{a, false, b, true, y.view()});
  return y;
}

Matrix principal_axes(const Matrix& x, int64_t count, double power) {
  constexpr double kRounding = 1e-7;  // of the largest eigenvalue of an fp32 Gram matrix
  Matrix gram(x.cols, x.cols), axes(count, x.cols);
  dispatch(*open_device("cpu"), Matmul{x.view(), true, x.view(), false, gram.view()});
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(
      Eigen::MatrixXf::Map(gram.values.data(), x.cols, x.cols).cast<double>());
  const Eigen::VectorXd squares = solver.eigenvalues().reverse();
  for (int64_t i = 0; i < std::min(count, x.cols) && squares[i] > kRounding * squares[0]; ++i) {
    const auto axis = solver.eigenvectors().col(x.cols - 1 - i);
    const double factor = std::copysign(std::pow(squares[i], power / 2), axis.maxCoeff() + axis.minCoeff());
    for (int64_t j = 0; j < x.cols; ++j) axes.row(i)[j] = static_cast<float>(factor * axis[j]);
  }
  return axes;
}

}  // namespace dlm
