#include "ops/smooth/smooth.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

Tensor in_type(const Tensor& x, DType dtype) {
  return x.dtype() == x.device().storage(dtype) ? x.detached() : cast(x.detached(), dtype);
}

Tensor half_norms(const Tensor& x) {
  Tensor y(x.device(), x.rows(), 1);
  dispatch(x.device(), HalfNorms{x, y});
  return y;
}

void check_shapes(const SmoothingTable& table, const Scores& scores, int64_t rows) {
  expect(table.values && (scores.mix || scores.query), "smooth: a table, and a mix or a query, are required");
  expect(!scores.query || !scores.token, "smooth: clean scores come from a query or a token, not both");
  expect(!table.keys || (!scores.mix && !scores.state), "smooth: a keyed table takes a query alone");
  expect(scores.state || !scores.slots, "smooth: slots need a state");
  expect_shape("smooth: mix", scores.mix, rows, kMixColumns, DType::kF32);
  expect_shape("smooth: query", scores.query, rows, (table.keys ? table.keys : table.values).cols());
  expect_shape("smooth: token", scores.token, rows, 1, DType::kI32);
  expect_shape("smooth: ids", scores.ids, rows, scores.ids.cols() == 3 ? 3 : 2, DType::kI32);
  expect_shape("smooth: slots", scores.slots, rows, 1, DType::kI32);
  expect_shape("smooth: state", scores.state, std::max(rows, scores.state.rows()), table.values.rows(),
               DType::kF32);
}

Tensor pack_for(Device& cpu, void* op) {
  TableParts<In>& table = static_cast<Smooth*>(op)->table;
  Tensor packed;
  dispatch(cpu, PackTable{table.values, &packed});
  table.packed = packed;
  return packed;
}

OpDescription describe_norms(Device&, const HalfNorms& op) {
  return {.reads = {{"x", op.x}},
          .writes = {{"y", op.y}},
          .flops = 2.0 * op.x.size(),
          .equation = "y[v] = |x[v]|² / 2"};
}

OpDescription describe_packing(Device&, const PackTable& op) {
  return {.reads = {{"values", op.values}},
          .makes_own_layout = true,
          .equation = "the table again, in the device's own layout"};
}

OpDescription describe_smooth(Device&, const Smooth& op) {
  return {
      .reads = {{"mix", op.scores.mix},
                {"values", op.table.values},
                {"query", op.scores.query},
                {"half_norms", op.table.half_norms},
                {"keys", op.table.keys},
                {"query_half_norms", op.query_half_norms},
                {"token", op.scores.token},
                {"ids", op.scores.ids},
                {"slots", op.scores.slots}},
      .writes = {{"mean", op.mean}, {"token", op.token}, {"confidence", op.confidence}},
      .updates = {{"state", op.scores.state, op.rows() * op.scores.state.cols}},
      .flops = 2.0 * op.rows() * op.table.values.rows * (op.scores.query.cols + (op.mean ? op.mean.cols : 0)),
      .arithmetic = op.table.values.dtype,
      .amplifies_rounding = true,
      .lay_out_for = pack_for,
      .kind = Work::kProducts,
      .equation = "mean = softmax(D0 / σ² + δ·ε)·E (Smoothie's Eqs. 2, 3)",
      .place = "corruption"};
}

const bool described = describe_ops<describe_norms, describe_packing, describe_smooth>();

}  // namespace

SmoothingTable smoothing_table(const Tensor& table, DType compute) {
  expect(table.size() > 0, "smooth: the table is empty");
  SmoothingTable parts{in_type(table, compute)};
  parts.half_norms = half_norms(parts.values);
  dispatch(table.device(), PackTable{parts.values, &parts.packed});
  return parts;
}

SmoothingTable keyed_table(const Tensor& values, const Tensor& keys, const Tensor& bias) {
  expect_shape("smooth: keys", keys, values.rows(), std::min<int64_t>(keys.cols(), kWidestKey), DType::kF32);
  expect_shape("smooth: bias", bias, 1, values.rows(), DType::kF32);
  SmoothingTable parts{values.detached(),
                       cast(bias.detached(), DType::kF32, -1).reshaped(values.rows(), 1),
                       {},
                       keys.detached()};
  dispatch(values.device(), PackTable{parts.values, &parts.packed});
  return parts;
}

Smoothed smooth(const SmoothingTable& table, const Scores& scores, SmoothingOutputs wanted) {
  const int64_t rows = (scores.mix ? scores.mix : scores.query).rows();
  check_shapes(table, scores, rows);
  Device& device = table.values.device();
  const Tensor query =
      scores.query ? in_type(scores.query, table.keys ? DType::kF32 : table.values.dtype()) : Tensor();
  const Tensor query_half_norms = query && !table.keys ? half_norms(query) : Tensor();
  Smoothed result{wanted.mean ? Tensor(device, rows, table.values.cols()) : Tensor(),
                  wanted.token ? Tensor(device, rows, 1, DType::kI32) : Tensor(),
                  wanted.confidence ? Tensor(device, rows, 1) : Tensor()};
  dispatch(device,
           Smooth{{table.values, table.half_norms, table.packed, table.keys},
                  {scores.mix, query, scores.token, scores.stream, scores.ids, scores.state, scores.slots},
                  query_half_norms,
                  result.mean,
                  result.token,
                  result.confidence});
  return result;
}

Tensor nearest_tokens(const SmoothingTable& table, const Tensor& query) {
  return smooth(table, {.query = query}, {.token = true}).token;
}

}  // namespace dlm
