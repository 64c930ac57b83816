#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

void copy(Reference&, const Copy& op) {
  begin_sums({op.y});
  for (int64_t n = 0; n < op.x.rows; ++n) {
    for (int64_t c = 0; c < op.x.cols; ++c) add_to(op.y, n, c, op.scale * at(op.x, n, c));
  }
}

Case shaped(int64_t rows, int64_t cols, int64_t skipped, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor x = t.input("x", rows, skipped + cols, DType::kF32).col_range(skipped, cols);
    t.output("y", cast(x, t.compute(), 0.5f));
  };
  return {concat(rows, "x", cols, skipped > 0 ? " strided" : ""), run, large};
}

void summed(Trial& t) {
  const Tensor a = t.input("a", 6, 19, DType::kF32);
  t.output("y", sum_of(a, t.input("b", 6, 19, t.compute())));
}

std::vector<Case> cases() {
  return {
      shaped(1, 1, 0), shaped(5, 37, 3), shaped(300, 128, 0), {"a sum", summed}, shaped(2048, 768, 0, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped(rows, cols, 0);
}

const bool registered = add_kernels<copy>(Reference::kKernels) && add_cases({"copy", cases, true, sized});

}  // namespace
}  // namespace dlm
