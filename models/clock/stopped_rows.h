#pragma once

#include "ops/embedding/embedding.h"
#include "ops/head/head.h"

namespace dlm {

// Stops the gradient through the last rows of a batch's tensors. By default, through none.
class StoppedRows {
 public:
  StoppedRows() = default;
  // The rows from `first` on, of `rows`.
  StoppedRows(Device& device, int32_t first, int32_t rows);

  // The same values.
  Tensor operator()(const Tensor& x) const;
  // Those rows are zero. It has no gradient.
  Tensor zeroed(const Tensor& x) const;
  // `vocabulary_head`, in which those rows give no gradient to the table.
  Prediction head(const Logits& logits, const Tensor& targets) const;

 private:
  Tensor stacked(const Tensor& top, const Tensor& bottom) const;

  int32_t first_ = 0, count_ = 0;
  RowIndex top_, bottom_;  // each row's place in its part, and -1 in the other
};

}  // namespace dlm
