#include "models/clock/stopped_rows.h"

#include <numeric>

namespace dlm {
namespace {

// With a gradient that goes nowhere, since some ops need one for every operand.
Tensor cut_off(const Tensor& x) {
  Tensor values = x.detached();
  values.track();
  return values;
}

}  // namespace

StoppedRows::StoppedRows(Device& device, int32_t first, int32_t rows) : first_(first), count_(rows - first) {
  std::vector<int32_t> top(rows, -1), bottom(rows, -1);
  std::iota(top.begin(), top.begin() + first, 0);
  std::iota(bottom.begin() + first, bottom.end(), 0);
  top_ = RowIndex(device, top);
  bottom_ = RowIndex(device, bottom);
}

Tensor StoppedRows::stacked(const Tensor& top, const Tensor& bottom) const {
  return first_ == 0 ? bottom : add_rows(take_rows(top, top_), bottom, bottom_);
}

Tensor StoppedRows::operator()(const Tensor& x) const {
  return count_ == 0 ? x : stacked(x, cut_off(x.row_range(first_, count_)));
}

Tensor StoppedRows::zeroed(const Tensor& x) const { return count_ == 0 ? x : take_rows(x.detached(), top_); }

Prediction StoppedRows::head(const Logits& logits, const Tensor& targets) const {
  if (count_ == 0) return vocabulary_head(logits, targets);
  const auto part = [&](int32_t first, int32_t count, const Tensor& table) {
    Logits some = logits;
    some.hidden = logits.hidden.row_range(first, count);
    some.query = logits.query.row_range(first, count);
    some.table = table;
    return count == 0 ? Prediction() : vocabulary_head(some, targets.row_range(first, count));
  };
  const Prediction top = part(0, first_, logits.table), bottom = part(first_, count_, cut_off(logits.table));
  return {stacked(top.cross_entropy, bottom.cross_entropy), stacked(top.estimate, bottom.estimate)};
}

}  // namespace dlm
