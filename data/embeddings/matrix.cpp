#include "data/embeddings/matrix.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/device.h"
#include "engine/kernel_table.h"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

using Vector = std::vector<double>;

void add_scaled(Vector& y, double factor, const Vector& x, size_t from) {
#pragma omp simd
  for (size_t i = from; i < y.size(); ++i) y[i] += factor * x[i];
}

// A symmetric matrix as basisᵀ·T·basis, where T is at first tridiagonal and in the end diagonal (Golub and
// Van Loan, Matrix Computations, section 8.3).
struct Eigensystem {
  explicit Eigensystem(const Matrix& symmetric) : size(symmetric.rows), basis(size, Vector(size)) {
    std::vector<Vector> a;
    for (size_t i = 0; i < size; ++i) {
      a.emplace_back(symmetric.row(i).begin(), symmetric.row(i).end());
      basis[i][i] = 1;
    }
    for (size_t k = 0; k < size; ++k) reflect(a, k);
    const double negligible = 1e-13 * std::accumulate(diagonal.begin(), diagonal.end(), 0.0);
    for (size_t last = size - 1; last > 0;) {
      size_t first = last;
      while (first > 0 && std::abs(beside[first - 1]) > negligible) --first;
      if (first < last) {
        qr_step(first, last);
      } else {
        --last;
      }
    }
  }

  // Householder's I - 2·v·vᵀ, which clears row and column k beyond the diagonal's neighbour.
  void reflect(std::vector<Vector>& a, size_t k) {
    const size_t next = k + 1;
    const auto inner = [&](const Vector& x, const Vector& y) {
      return std::inner_product(x.begin() + next, x.end(), y.begin() + next, 0.0);
    };
    Vector v = a[k];
    const double length = std::sqrt(inner(v, v));
    diagonal.push_back(v[k]);
    beside.push_back(length > 0 ? -std::copysign(length, v[next]) : 0);
    if (length == 0) return;
    v[next] -= beside[k];
    const double norm = std::sqrt(inner(v, v));
    for (double& element : v) element /= norm;
    Vector w(size), along(size);
    for (size_t i = next; i < size; ++i) {
      add_scaled(w, v[i], a[i], next);
      add_scaled(along, v[i], basis[i], 0);
    }
    add_scaled(w, -inner(v, w), v, next);
    for (size_t i = next; i < size; ++i) {
      add_scaled(a[i], -2 * v[i], w, next);
      add_scaled(a[i], -2 * w[i], v, next);
      add_scaled(basis[i], -2 * v[i], along, 0);
    }
  }

  // An implicit QR step with Wilkinson's shift: rotations chase a bulge from `first` down to `last`.
  void qr_step(size_t first, size_t last) {
    const double half_gap = (diagonal[last - 1] - diagonal[last]) / 2, corner = beside[last - 1];
    const double shift =
        diagonal[last] - corner * corner / (half_gap + std::copysign(std::hypot(half_gap, corner), half_gap));
    double x = diagonal[first] - shift, bulge = beside[first];
    for (size_t k = first; k < last; ++k) {
      const double radius = std::hypot(x, bulge);
      const double c = radius > 0 ? x / radius : 1, s = radius > 0 ? bulge / radius : 0;
      if (k > first) beside[k - 1] = radius;
      const double p = diagonal[k], q = diagonal[k + 1], e = beside[k];
      diagonal[k] = c * c * p + 2 * c * s * e + s * s * q;
      diagonal[k + 1] = p + q - diagonal[k];
      x = beside[k] = c * s * (q - p) + (c * c - s * s) * e;
      if (k + 1 < last) {
        bulge = s * beside[k + 1];
        beside[k + 1] *= c;
      }
      double *upper = basis[k].data(), *lower = basis[k + 1].data();
#pragma omp simd
      for (size_t i = 0; i < size; ++i) {
        const double above = upper[i];
        upper[i] = c * above + s * lower[i];
        lower[i] = c * lower[i] - s * above;
      }
    }
  }

  size_t size;
  std::vector<Vector> basis;
  Vector diagonal, beside;  // of T
};

}  // namespace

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
  const Eigensystem system(gram);
  const Vector& squares = system.diagonal;
  std::vector<size_t> order(x.cols);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return squares[a] > squares[b]; });
  for (int64_t i = 0; i < std::min(count, x.cols) && squares[order[i]] > kRounding * squares[order[0]]; ++i) {
    const Vector& axis = system.basis[order[i]];
    const auto [least, most] = std::minmax_element(axis.begin(), axis.end());
    const double factor = std::copysign(std::pow(squares[order[i]], power / 2), *most + *least);
    for (int64_t j = 0; j < x.cols; ++j) axes.row(i)[j] = static_cast<float>(factor * axis[j]);
  }
  return axes;
}

}  // namespace dlm
