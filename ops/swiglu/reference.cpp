#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/swiglu/swiglu.h"

namespace dlm {
namespace {

void forward(Reference&, const SwigluForward& op) {
  for (int64_t n = 0; n < op.y.rows; ++n) {
    for (int64_t c = 0; c < op.y.cols; ++c) {
      at(op.y, n, c) = at(op.x, n, c) / (1 + std::exp(-at(op.x, n, c))) * at(op.x, n, op.y.cols + c);
    }
  }
}

void backward(Reference&, const SwigluBackward& op) {
  begin_sums({op.dx});
  for (int64_t n = 0; n < op.dy.rows; ++n) {
    for (int64_t c = 0; c < op.dy.cols; ++c) {
      const double gate = at(op.x, n, c), up = at(op.x, n, op.dy.cols + c), s = 1 / (1 + std::exp(-gate));
      add_to(op.dx, n, c, at(op.dy, n, c) * up * s * (1 + gate * (1 - s)));
      add_to(op.dx, n, op.dy.cols + c, at(op.dy, n, c) * gate * s);
    }
  }
}

Case shaped(int64_t rows, int64_t cols, float spread, bool large = false) {
  const auto run = [=](Trial& t) {
    t.output("y", swiglu(t.input("x", rows, 2 * cols, t.compute(), {-spread, spread})));
  };
  return {concat(rows, "x", cols), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, 2), shaped(7, 21, 120), shaped(150, 128, 4), shaped(2048, 2048, 4, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 2048);
  return shaped(rows, cols, 4);
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"swiglu", cases, true, sized});

}  // namespace
}  // namespace dlm
