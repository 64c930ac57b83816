#include "engine/reference.h"

#include <utility>

#include "ops/check/cases.h"
#include "ops/copy/copy.h"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm {
namespace {

void add(Reference&, const FixedAdd& op) {
  for (int64_t i = 0; i < op.x.cols; ++i) {
    const int64_t coarse = i + op.sums.cols - op.x.cols;
    if (op.starts) op.sums.row<int64_t>(0)[i] = 0;
    if (std::abs(at(op.x, 0, i)) < op.limit) {
      op.sums.row<int64_t>(0)[i] += std::llrint(at(op.x, 0, i) * FixedSum::kScale);
    } else if (coarse >= op.x.cols &&
               std::abs(at(op.x, 0, i)) < op.limit * FixedSum::kScale / FixedSum::kCoarseScale) {
      op.sums.row<int64_t>(0)[coarse] += std::llrint(at(op.x, 0, i) * FixedSum::kCoarseScale);
    } else {
      op.overflowed.integer(0) = 1;
    }
  }
}

void take(Reference& reference, const FixedTake& op) {
  add(reference, op);
  const auto take_sum = [&op](int64_t i) {
    return static_cast<double>(std::exchange(op.sums.row<int64_t>(0)[i], 0));
  };
  for (int64_t i = 0; i < op.result.cols; ++i) {
    double sum = take_sum(i) / FixedSum::kScale;
    if (i >= op.first_wide()) sum += take_sum(i + op.sums.cols - op.result.cols) / FixedSum::kCoarseScale;
    at(op.result, 0, i) = op.overflowed.integer(0) != 0 ? NAN : sum;
  }
}

Case shaped(int64_t count, bool large = false) {
  const auto run = [=](Trial& t) {
    FixedSum sum(t.device(), count, 3);
    const Tensor result(t.device(), 1, count);
    for (const bool has_last : {false, true}) {
      sum.add(t.constant(1, count, DType::kF32));
      sum.add(t.constant(1, count, DType::kF32, {-1000, 1000}));
      sum.take(result, has_last ? result : Tensor());
      t.output(has_last ? "next sum" : "sum", result);
    }
  };
  return {concat(count, " values"), run, large};
}

void overflows(Trial& t) {
  FixedSum sum(t.device(), 3, 4);
  const Tensor result(t.device(), 1, 3);
  std::vector<float> reported;
  for (const float value : {2e6f, -2e6f, NAN, INFINITY, 1e6f}) {
    const Tensor term = upload(t.device(), std::vector{1.f, value, 2.f}, 3);
    for (const bool is_last : {false, true}) {
      sum.add(is_last ? zeros(t.device(), 1, 3) : term);
      sum.take(result, is_last ? term : Tensor());
      reported.push_back(std::isnan(read<float>(result)[is_last ? 1 : 0]) ? 1 : 0);
    }
  }
  t.output("reported", upload(t.device(), reported));
}

// Each value is shown as a share of its size, so that the large ones hide no error in the others.
void wide_elements(Trial& t) {
  FixedSum sum(t.device(), 11, 2, 5);
  const Tensor result(t.device(), 1, 11);
  const std::vector<float> values{1, 2, 3, 4, 5, 6, 3e6f, -1e9f, 7, 1e13f, -9e18f};
  for (const char* name : {"sum", "next sum"}) {
    sum.add(upload(t.device(), values, 11));
    sum.take(result, cast(upload(t.device(), values, 11), DType::kF32, 1e-3f));
    std::vector<float> shares = read<float>(result);
    for (size_t i = 0; i < shares.size(); ++i) shares[i] /= values[i];
    t.output(name, upload(t.device(), shares));
  }
}

std::vector<Case> cases() {
  return {shaped(1),
          shaped(37),
          shaped(20003),
          {"overflow", overflows},
          {"wide elements", wide_elements},
          shaped(1 << 22, true)};
}

Case sized(Sizes& sizes) { return shaped(sizes.count("count", 1 << 22, 1, 1 << 30)); }

const bool registered =
    add_kernels<add, take>(Reference::kKernels) && add_cases({"fixed_sum", cases, false, sized});

}  // namespace
}  // namespace dlm
