#pragma once

#include <functional>
#include <map>
#include <optional>

#include "engine/memory/parameters.h"
#include "engine/ranks/ranks.h"
#include "ops/fixed_sum/fixed_sum.h"
#include "train/recipe/recipe.h"

namespace dlm {

// Sums a step's gradients over its micro-batches, on whichever ranks they run. In the exact sum each
// micro-batch fills the buffer anew, and the buffers are added in fixed point, so it cannot matter who
// computed which.
class GradientSum {
 public:
  GradientSum(Parameters& parameters, const TrainConfig& config, Ranks& ranks);

  // Calls `backward` with 0 to count - 1, for this rank's micro-batches, and leaves the sum of all the ranks'
  // in the parameters' gradients.
  void over(int64_t count, const std::function<void(int64_t)>& backward);

 private:
  void send(Parameters::Span bucket);
  void send_the_rest();
  void expect_same_buckets() const;

  Parameters& parameters_;
  Ranks& ranks_;
  std::optional<FixedSum> exact_;     // absent for the fp32 sum, or a step of one micro-batch
  std::unique_ptr<Reducer> reducer_;  // absent on one rank
  std::map<int64_t, int64_t> sent_;   // in this step, from each bucket's start to its end
  uint64_t order_ = 0;                // a hash of all the buckets, as they were sent
};

// Throws if some rank would have no micro-batch.
void expect_work_for(int ranks, const TrainConfig& config);

}  // namespace dlm
