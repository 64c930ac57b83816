#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/modulate/modulate.h"

namespace dlm {
namespace {

void forward(Reference&, const ModulateForward& op) {
  for (int64_t n = 0; n < op.x.rows; ++n) {
    const int32_t j = op.which.integer(n);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      at(op.y, n, c) = at_or(0, op.base, n, c) + at(op.x, n, c) * (op.offset + at(op.scale, j, c)) +
                       at_or(0, op.shift, j, c);
    }
  }
}

Case shaped(int64_t rows, int64_t cols, int32_t conditions, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor which = upload(t.device(), Trial::integers(rows, 0, conditions - 1));
    const Tensor table = t.constant(conditions, 3 * cols, t.compute()),
                 x = t.constant(rows, cols, t.compute());
    t.output("modulated", modulate(x, table.col_range(0, cols), table.col_range(cols, cols), which));
    t.output("gated",
             add_gated(t.constant(rows, cols, DType::kF32), x, table.col_range(2 * cols, cols), which));
  };
  return {concat(rows, "x", cols, " under ", conditions), run, large};
}

std::vector<Case> cases() {
  return {shaped(1, 1, 1), shaped(6, 19, 7), shaped(170, 64, 5), shaped(2048, 768, 32, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped(rows, cols, sizes.count("conditions", 32));
}

const bool registered =
    add_kernels<forward>(Reference::kKernels) && add_cases({"modulate", cases, true, sized});

}  // namespace
}  // namespace dlm
