#pragma once

#include <cmath>

#include "engine/tensor.h"

namespace dlm {

// A sum of flat fp32 buffers whose bits do not depend on the order of its terms, nor on who added which:
// each term is rounded to a multiple of 2⁻⁴⁰, ties to even, and added as an int64.
// The last `wide` elements each have a second, coarse sum, in multiples of 4, for the terms that are too
// large for the first. These reach 2⁶⁴, past which a squared norm would overflow anyway.
class FixedSum {
 public:
  static constexpr float kScale = 0x1p40f, kCoarseScale = 0x1p-2f;

  // For at most `terms` buffers of `count` values between two calls of `take`.
  FixedSum(Device& device, int64_t count, int64_t terms, int64_t wide = 0);

  void add(const Tensor& x);
  // Adds a part of a buffer, from element `first` on, and returns that part of the integer sums. It
  // holds all of the wide elements or none. The first buffer is added whole before any part of the second.
  Tensor add_at(int64_t first, const Tensor& part);
  // Two FixedSums merge by adding their integer sums and these flags.
  const Tensor& overflowed() const { return overflowed_; }
  // Writes the sum and starts a new one. If any value was not finite, or so large that `terms` of them could
  // overflow, every element is NaN, which the gradient norm then reports.
  // `last` is one more term, and may be `result`. A fault in it need make only its own element NaN.
  void take(const Tensor& result, const Tensor& last = {});

 private:
  Tensor sums_, overflowed_;
  int64_t count_;
  int64_t stale_;  // the elements that no term has reached since the last `take`
  float limit_;
};

struct FixedAdd {
  static constexpr const char* kName = "fixed_add";
  In x;
  float limit;  // a value that fits no sum adds nothing, and sets `overflowed` to 1
  InOut sums;   // int64: one for each of x's values inside ±limit, then the coarse ones of its last values
  InOut overflowed;  // int32 [1, 1]
  bool starts;       // the sums, but for the coarse ones, count as zero and are not read

  // For a value outside ±limit. False if it does not fit a coarse sum either.
  DLM_HOST_DEVICE bool add_coarsely(int64_t i) const {
    const int64_t place = i + sums.cols - x.cols;
    const float value = x.row<float>(0)[i];
    if (place < x.cols || !(fabsf(value) < limit * (FixedSum::kScale / FixedSum::kCoarseScale))) return false;
    sums.row<int64_t>(0)[place] += llrintf(value * FixedSum::kCoarseScale);
    return true;
  }
};

// x is optional. The coarse sums are left zero, and the others as they were.
struct FixedTake : FixedAdd {
  static constexpr const char* kName = "fixed_take";
  Out result;

  DLM_HOST_DEVICE int64_t first_wide() const { return 2 * result.cols - sums.cols; }
  // Adds a wide element's coarse sum to its result.
  DLM_HOST_DEVICE void take_coarse(int64_t i) const {
    int64_t& sum = sums.row<int64_t>(0)[i + sums.cols - result.cols];
    result.row<float>(0)[i] += static_cast<float>(sum) / FixedSum::kCoarseScale;
    sum = 0;
  }
};

}  // namespace dlm
