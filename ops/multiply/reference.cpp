#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/multiply/multiply.h"

namespace dlm {
namespace {

void multiply(Reference&, const Multiply& op) {
  begin_sums({op.y});
  for (int64_t n = 0; n < op.a.rows; ++n) {
    for (int64_t c = 0; c < op.a.cols; ++c) add_to(op.y, n, c, at(op.a, n, c) * at(op.b, n, c));
  }
}

Case shaped(int64_t rows, int64_t cols, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor a = t.input("a", rows, cols, t.compute());
    t.output("y", product_of(a, t.input("b", rows, cols, DType::kF32)));
  };
  return {concat(rows, "x", cols), run, large};
}

std::vector<Case> cases() { return {shaped(1, 1), shaped(5, 37), shaped(300, 128), shaped(2048, 768, true)}; }

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped(rows, cols);
}

const bool registered =
    add_kernels<multiply>(Reference::kKernels) && add_cases({"multiply", cases, true, sized});

}  // namespace
}  // namespace dlm
