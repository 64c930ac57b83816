#include "ops/matmul/packed.h"

#include <cmath>

#include "engine/kernel_table.h"
#include "ops/check/check.h"
#include "ops/copy/copy.h"
#include "ops/matmul/matmul.h"
#include "tests/catch.h"

namespace dlm {
namespace {

// Each row has its own size, and one large element.
std::vector<float> uneven_rows(int64_t rows, int64_t cols, uint32_t example) {
  std::vector<float> values(rows * cols);
  for (int64_t i = 0; i < rows * cols; ++i)
    values[i] = (2 * Trial::stream().uniform(example, 0, i) - 1) * static_cast<float>(1 + i / cols % 7) *
                (i % cols == 5 ? 3.f : 1.f);
  return values;
}

std::vector<float> product(Device& device, const std::vector<float>& x, const std::vector<float>& w,
                           int64_t depth) {
  Tensor weight = upload(device, w, depth);
  weight.set_for_products(quantised(device, w, depth));
  return read<float>(linear(upload(device, x, depth), weight));
}

TEST_CASE("stacked products have the bits that each has alone, on any number of threads") {
  const int threads = GENERATE(1, 2, 6), count = GENERATE(1, 3, 4);
  const std::unique_ptr<Device> cpu = open_device("cpu", {.threads = threads});
  const Tensor x = cast(upload(*cpu, uneven_rows(int64_t{count} * 130, 130, 0), 130), DType::kBf16);
  const Tensor together(*cpu, x.rows(), 130), alone = empty_like(together);
  for (const auto& [left, right] : {std::pair(false, false), {true, false}, {false, true}}) {
    dispatch(*cpu, StackedMatmul{{x, left, x, right, together}, count});
    for (int64_t first = 0; first < x.rows(); first += 130) {
      const Tensor one = x.row_range(first, 130);
      dispatch(*cpu, Matmul{one, left, one, right, alone.row_range(first, 130)});
    }
    CHECK((read<float>(together) == read<float>(alone)));
  }
}

TEST_CASE("a packed bf16 weight gives the bits of the weight itself, for any number of rows on every level") {
  const auto [depth, cols] = GENERATE(std::pair(32, 1), std::pair(96, 64), std::pair(800, 437));
  const std::vector<float> w = uneven_rows(cols, depth, 1);
  for (const DeviceListing& listed : list_devices()) {
    if (!listed.usable || !listed.name.starts_with("cpu:")) continue;
    const std::unique_ptr<Device> cpu = open_device(listed.name, {.threads = 3});
    const Tensor plain = cast(upload(*cpu, w, depth), DType::kBf16);
    Tensor weight = plain;
    weight.set_for_products(packed(*cpu, w, depth));
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 100}) {
      CAPTURE(listed.name, rows, depth, cols);
      const Tensor x = cast(upload(*cpu, uneven_rows(rows, depth, 0), depth), DType::kBf16);
      CHECK(read<float>(linear(x, weight, {.fp32 = true})) == read<float>(linear(x, plain, {.fp32 = true})));
    }
  }
}

TEST_CASE(
    "a product with 8-bit weights is near the true one, despite huge activations, and the same for a row "
    "alone") {
  const auto [rows, depth, cols] =
      GENERATE(std::tuple(1, 32, 1), std::tuple(7, 96, 37), std::tuple(43, 576, 601));
  std::vector<float> x = uneven_rows(rows, depth, 0), w = uneven_rows(cols, depth, 1);
  // They meet weights of zero, so all that they can do is to coarsen the rounding of the others.
  for (const int k : {8, 10, 31}) {
    for (int64_t r = 0; r < rows; r += 2) x[r * depth + k] *= 100;
    for (int64_t c = 0; c < cols; c += 2) w[c * depth + k] = 0;
  }
  for (const DeviceListing& listed : list_devices()) {
    if (!listed.usable || !listed.name.starts_with("cpu:")) continue;
    CAPTURE(listed.name, depth);
    const std::vector<float> y = product(*open_device(listed.name, {.threads = 3}), x, w, depth);
    double worst = 0;
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      double expected = 0, x_squares = 0, w_squares = 0, x_mean = 0, w_largest = 0;
      for (int64_t k = 0; k < depth; ++k) {
        const double a = x[i / cols * depth + k], b = w[i % cols * depth + k];
        expected += a * b;
        x_squares += b == 0 ? 0 : a * a;
        w_squares += b * b;
        x_mean += std::abs(a) / depth;
        w_largest = std::max(w_largest, std::abs(b));
      }
      // Of uniform rounding errors on both sides.
      const double variance = (std::pow(w_largest, 2) * x_squares + std::pow(5 * x_mean, 2) * w_squares) / 12;
      worst = std::max(worst, std::abs(y[i] - expected) / (std::sqrt(variance) / 127));
    }
    CHECK(worst < 5);
    const std::vector<float> last =
        product(*open_device(listed.name, {.threads = 1}), {x.end() - depth, x.end()}, w, depth);
    CHECK(last == std::vector(y.end() - cols, y.end()));
  }
}

TEST_CASE("a product with 8-bit weights neither overflows nor hides a NaN") {
  constexpr int64_t kDepth = 11008;
  const std::unique_ptr<Device> cpu = open_device("cpu");
  std::vector<float> x(3 * kDepth, -2), w(2 * kDepth, 3);
  std::fill_n(x.begin(), kDepth, 0);
  std::fill_n(w.begin(), kDepth, 0);
  x.back() = NAN;
  const std::vector<float> y = product(*cpu, x, w, kDepth);
  CHECK(std::vector(y.begin(), y.begin() + 3) == std::vector<float>{0, 0, 0});
  CHECK(std::abs(y[3] / (-6 * kDepth) - 1) < 1e-6);
  CHECK(std::isnan(y[5]));
  CHECK(!quantised(*cpu, std::vector<float>(96), 48));
}

}  // namespace
}  // namespace dlm
