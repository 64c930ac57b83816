#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/dropout/dropout.h"

namespace dlm {
namespace {

void drop(Reference&, const Dropout& op) {
  begin_sums({op.y});
  for (int64_t n = 0; n < op.x.rows; ++n) {
    for (int64_t c = 0; c < op.x.cols; ++c)
      add_to(op.y, n, c, at_or(0, op.base, n, c) + op.factor(n, c) * at(op.x, n, c));
  }
}

Case shaped(int64_t rows, int64_t cols, bool onto_base, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor x = t.input("x", rows, cols, t.compute());
    const Tensor base = onto_base ? t.input("base", rows, cols, DType::kF32) : Tensor();
    t.output("y", dropout(x, 0.3f, Trial::stream(), t.row_ids(rows), base));
  };
  return {concat(rows, "x", cols, onto_base ? " onto a base" : ""), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, true), shaped(7, 301, false), shaped(150, 128, true), shaped(2048, 768, true, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped(rows, cols, sizes.flag("base", true));
}

const bool registered = add_kernels<drop>(Reference::kKernels) && add_cases({"dropout", cases, true, sized});

}  // namespace
}  // namespace dlm
