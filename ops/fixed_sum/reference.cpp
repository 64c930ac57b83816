#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm {
namespace {

void add(Reference&, const FixedAdd& op) {
  for (int64_t i = 0; i < op.x.cols; ++i) {
    if (std::abs(at(op.x, 0, i)) < op.limit) {
      op.sums.row<int64_t>(0)[i] += std::llrint(at(op.x, 0, i) * FixedSum::kScale);
    } else {
      op.overflowed.integer(0) = 1;
    }
  }
}

void take(Reference&, const FixedTake& op) {
  for (int64_t i = 0; i < op.sums.cols; ++i) {
    int64_t& sum = op.sums.row<int64_t>(0)[i];
    at(op.result, 0, i) = op.overflowed.integer(0) != 0 ? NAN : static_cast<double>(sum) / FixedSum::kScale;
    sum = 0;
  }
}

Case shaped(int64_t count, bool large = false) {
  const auto run = [=](Trial& t) {
    FixedSum sum(t.device(), count, 2);
    const Tensor result(t.device(), 1, count);
    for (const char* name : {"sum", "next sum"}) {
      sum.add(t.constant(1, count, DType::kF32));
      sum.add(t.constant(1, count, DType::kF32, {-1000, 1000}));
      sum.take(result);
      t.output(name, result);
    }
  };
  return {concat(count, " values"), run, 0, large};
}

void overflows(Trial& t) {
  FixedSum sum(t.device(), 3, 4);
  const Tensor result(t.device(), 1, 3);
  std::vector<float> reported;
  for (const float value : {2e6f, -2e6f, NAN, INFINITY, 1e6f}) {
    sum.add(upload(t.device(), std::vector{1.f, value, 2.f}, 3));
    sum.take(result);
    reported.push_back(std::isnan(read<float>(result)[0]) ? 1 : 0);
  }
  t.output("reported", upload(t.device(), reported));
}

std::vector<Case> cases() {
  return {shaped(1), shaped(37), shaped(20003), {"overflow", overflows}, shaped(1 << 22, true)};
}

Case sized(Sizes& sizes) { return shaped(sizes.count("count", 1 << 22, 1, 1 << 30)); }

const bool registered =
    add_kernels<add, take>(Reference::kKernels) && add_cases({"fixed_sum", cases, false, sized});

}  // namespace
}  // namespace dlm
