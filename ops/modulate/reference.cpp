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

void backward(Reference&, const ModulateBackward& op) {
  begin_sums({op.dx, op.dscale, op.dshift});
  for (int64_t n = 0; n < op.x.rows; ++n) {
    const int32_t j = op.which.integer(n);
    for (int64_t c = 0; c < op.x.cols; ++c) {
      add_to(op.dx, n, c, at(op.dy, n, c) * (op.offset + at(op.scale, j, c)));
      add_to(op.dscale, j, c, at(op.dy, n, c) * at(op.x, n, c));
      add_to(op.dshift, j, c, at(op.dy, n, c));
    }
  }
}

// Of every five rows, the first `noisy` have a condition of their own.
Case shaped(int64_t rows, int64_t cols, int noisy, bool large = false) {
  const auto run = [=](Trial& t) {
    std::vector<int32_t> rows_condition(rows);
    int32_t conditions = 1;
    for (int64_t n = 0; n < rows; ++n) rows_condition[n] = n % 5 < noisy ? conditions++ : 0;
    const Tensor which = upload(t.device(), rows_condition);
    const Tensor table = t.input("conditions", conditions, 3 * cols, t.compute());
    t.output("modulated", modulate(t.input("x", rows, cols, t.compute()), table.col_range(0, cols),
                                   table.col_range(cols, cols), which));
    const Tensor branch = t.input("branch", rows, cols, t.compute());
    t.output("gated", add_gated(t.input("base", rows, cols, DType::kF32), branch,
                                table.col_range(2 * cols, cols), which));
  };
  return {concat(rows, "x", cols, ", ", noisy, "/5 noisy"), run, large};
}

void partly_constant(Trial& t) {
  const Tensor which = upload(t.device(), std::vector<int32_t>{0, 2, 0, 1, 0});
  const Tensor scale = t.constant(3, 16, t.compute()), shift = t.input("shift", 3, 16, t.compute());
  t.output("y", modulate(t.constant(5, 16, t.compute()), scale, shift, which));
}

std::vector<Case> cases() {
  return {shaped(1, 1, 0),
          shaped(6, 19, 5),
          shaped(170, 64, 2),
          shaped(2100, 9, 1),
          {"constant x and scale", partly_constant},
          shaped(2048, 768, 3, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return shaped(rows, cols, sizes.count("noisy_fifths", 3, 0, 5));
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"modulate", cases, true, sized});

}  // namespace
}  // namespace dlm
