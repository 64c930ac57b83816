#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/loss/loss.h"

namespace dlm {
namespace {

void sum(Reference&, const WeightedSum& op) {
  for (int64_t n = 0; n < op.values.rows; ++n) at(op.total, 0) += at(op.values, n) * at(op.weights, n);
}

Case shaped(int64_t rows, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor total = t.constant(1, 1, DType::kF32),
                 values = t.input("values", rows, 1, DType::kF32, {0, 1});
    add_loss(total, values, t.constant(rows, 1, DType::kF32, {0, 0.1f}));
    t.loss("total", total);
  };
  return {concat(rows, " rows"), run, large};
}

std::vector<Case> cases() { return {shaped(1), shaped(37), shaped(1500), shaped(16384, true)}; }

Case sized(Sizes& sizes) { return shaped(sizes.count("rows", 16384)); }

const bool registered = add_kernels<sum>(Reference::kKernels) && add_cases({"loss", cases, false, sized});

}  // namespace
}  // namespace dlm
