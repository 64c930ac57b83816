#include "ops/pick/pick.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "ops/matmul/matmul.h"

namespace dlm {
namespace {

OpDescription describe_pick(Device&, const Pick& op) {
  // What is left in h is no result.
  return {.reads = {{"h", op.h},
                    {"query", op.query},
                    {"table", op.table},
                    {"seen", op.filters.seen},
                    {"seen_ranges", op.filters.seen_ranges},
                    {"end_growth", op.filters.end_growth},
                    {"ids", op.draw.ids}},
          .writes = {{"token", op.token}, {"confidence", op.confidence}, {"estimate", op.estimate}},
          .flops = op.h.size() * (4.0 + 4.0 * op.table.cols),
          .amplifies_rounding = true};
}

const bool described = describe_ops<describe_pick>();

}  // namespace

void pick_tokens(const Logits& logits, const Draw& draw, const Filters& filters, const Choice& choice) {
  constexpr int64_t kChunkRows = 128;
  Device& device = logits.hidden.device();
  const int64_t rows = logits.hidden.rows();
  expect(draw.temperature == 0 || draw.ids, "pick: a draw needs its rows' ids");
  expect_shape("pick: ids", draw.ids, rows, 2, DType::kI32);
  expect_shape("pick: seen_ranges", filters.seen_ranges, rows, 2, DType::kI32);
  expect_shape("pick: end_growth", filters.end_growth, rows, 1, DType::kF32);
  expect_shape("pick: query", logits.query, rows, logits.table.cols(), DType::kF32);
  expect_shape("pick: table", logits.table, logits.weight.rows(), logits.query.cols(), DType::kF32);
  expect(logits.table.cols() <= kLargestLatent, "pick: the table is wider than ", kLargestLatent);
  expect_choice_for(logits, choice, 1);
  for (int64_t first = 0; first < rows; first += kChunkRows) {
    const int64_t count = std::min(kChunkRows, rows - first);
    const auto part = [&](const View& view) { return view.row_range(first, count); };
    const Tensor h =
        linear(logits.hidden.row_range(first, count), logits.weight, {.bias = logits.bias, .fp32 = true});
    dispatch(device, Pick{h,
                          logits.cap,
                          part(logits.query),
                          logits.table,
                          {filters.seen, part(filters.seen_ranges), filters.repetition, filters.end,
                           part(filters.end_growth), filters.top_k, filters.top_p},
                          {draw.temperature, draw.stream, part(draw.ids)},
                          part(choice.token),
                          part(choice.confidence),
                          part(choice.estimate)});
  }
}

}  // namespace dlm
