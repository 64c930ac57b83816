#include "ops/embedding/embedding.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

Tensor gather(const Tensor& table, const RowIndex& rows, const Tensor& base, DType dtype) {
  expect(rows.largest < table.rows(), "embedding: no row ", rows.largest, " in a table of ", table.rows());
  expect_shape("embedding: base", base, rows.index.rows(), table.cols());
  Tensor y(table.device(), rows.index.rows(), table.cols(), dtype);
  dispatch(table.device(), EmbeddingForward{table, rows.index, base, y});
  if (Tape::wants(table, base)) {
    Tape::record([rows, dtable = table.gradient(), dbase = base.gradient(), output = y.track()] {
      const Tensor dy = output.take();
      add_to_rows(dtable, rows, dy);
      pass_gradient(dbase, dy);
    });
  }
  return y;
}

OpDescription describe_forward(Device&, const EmbeddingForward& op) {
  return {.reads = {{"table", op.table, std::min(op.table.size(), op.y.size())},
                    {"index", op.index},
                    {"base", op.base}},
          .writes = {{"y", op.y}},
          .flops = 1.0 * op.base.size(),
          .equation = "y[n] = base[n] + table[index[n]]"};
}

OpDescription describe_backward(Device&, const EmbeddingBackward& op) {
  const int64_t summed = op.readers.rows * op.dy.cols;
  return {.reads = {{"dy", op.dy, summed}, {"index", op.index}, {"readers", op.readers}, {"runs", op.runs}},
          .updates = {{"dtable", op.dtable, (op.runs.rows - 1) * op.dy.cols}},
          .flops = 1.0 * summed,
          .equation = "dtable[index[n]] += dy[n]"};
}

OpDescription describe_scatter(Device&, const ScatterRows& op) {
  return {.reads = {{"x", op.x}, {"index", op.index}}, .writes = {{"target", op.target, op.x.size()}}};
}

const bool described = describe_ops<describe_forward, describe_backward, describe_scatter>();

}  // namespace

RowIndex::RowIndex(Device& device, const std::vector<int32_t>& rows) {
  Parcel parcel(device, 3 * std::ssize(rows) + 1);
  *this = RowIndex(parcel, rows);
  parcel.send();
}

RowIndex::RowIndex(Parcel& parcel, const std::vector<int32_t>& rows, bool with_inverse) {
  std::vector<int64_t> pairs;  // the table row in the upper half, its reader in the lower
  for (int64_t n = 0; n < std::ssize(rows); ++n) {
    if (rows[n] >= 0) pairs.push_back(int64_t{rows[n]} << 32 | n);
  }
  if (!std::is_sorted(pairs.begin(), pairs.end())) std::sort(pairs.begin(), pairs.end());
  std::vector<int32_t> order, starts;
  for (const int64_t pair : pairs) {
    if (pair >> 32 != largest) starts.push_back(static_cast<int32_t>(order.size()));
    largest = static_cast<int32_t>(pair >> 32);
    order.push_back(static_cast<int32_t>(pair));
  }
  distinct = static_cast<int32_t>(starts.size());
  starts.push_back(static_cast<int32_t>(order.size()));
  index = parcel.add(rows);
  if (!with_inverse) return;
  readers = parcel.add(order);
  runs = parcel.add(starts);
}

Tensor embedding(const Tensor& table, const RowIndex& rows, const Tensor& base) {
  return gather(table, rows, base, base ? base.dtype() : table.dtype());
}

Tensor embedding(const Tensor& table, const RowIndex& rows, DType dtype) {
  return gather(table, rows, {}, dtype);
}

void add_to_rows(const Gradient& dtable, const RowIndex& rows, const Tensor& dy) {
  if (!dtable) return;
  expect(static_cast<bool>(rows.runs), "embedding: the backward pass needs the index's inverse");
  InOut sums = dtable.peek();
  sums.add = true;
  dispatch(dy.device(), EmbeddingBackward{dy, rows.index, rows.readers, rows.runs, sums});
}

void expect_places_for(const Tensor& x, const RowIndex& rows, const Tensor& target) {
  expect_shape("scatter_rows: x", x, rows.index.rows(), target.cols(), target.dtype());
  expect(rows.largest < target.rows() && rows.distinct == x.rows(),
         "scatter_rows: each row needs a place of its own in the target");
}

void scatter_rows(const Tensor& x, const RowIndex& rows, const Tensor& target) {
  expect_places_for(x, rows, target);
  dispatch(x.device(), ScatterRows{x, rows.index, target});
}

}  // namespace dlm
