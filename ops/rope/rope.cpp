#include "ops/rope/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

Operand angles_for(const In& table, int64_t rows) {
  return {"table", table, std::min(table.rows, rows) * table.cols};
}

OpDescription describe_rope(Device&, const Rope& op) {
  return {.reads = {{"positions", op.positions}, angles_for(op.table, op.x.rows)},
          .updates = {{"x", op.x}},
          .flops = 3.0 * op.x.size(),
          .equation = "(a, b) ← (a·cos θ - b·sin θ, a·sin θ + b·cos θ)",
          .backward_equation = "the gradient, turned by -θ"};
}

OpDescription describe_caching(Device&, const RotateIntoCache& op) {
  return {.reads = {{"k", op.k},
                    {"v", op.v},
                    {"positions", op.rotation.positions},
                    angles_for(op.rotation.table, op.q.rows),
                    {"index", op.index}},
          .writes = {{"cache", op.keys, op.k.size()}, {"cache", op.values, op.v.size()}},
          .updates = {{"q", op.q}},
          .flops = 3.0 * (op.q.size() + op.k.size())};
}

void rotate_then_scatter(Device& device, const RotateIntoCache& op) {
  rotate_both(device, op.q, op.k, op.rotation, 1);
  dispatch(device, ScatterRows{op.k, op.index, op.keys});
  dispatch(device, ScatterRows{op.v, op.index, op.values});
}

const bool described =
    describe_ops<describe_rope, describe_caching>() && add_kernels<rotate_then_scatter>(kComposed);

}  // namespace

void rotate_both(Device& device, const InOut& q, const InOut& k, const RotationTerms<In>& rotation,
                 float direction) {
  const View both = q.col_range(0, q.cols + k.cols);
  if (both.cols <= q.stride && k.stride == q.stride && k.data == q.col_range(q.cols, 0).data)
    return dispatch(device, Rope{both, rotation.positions, rotation.table, direction});
  for (const View& x : {q, k}) dispatch(device, Rope{x, rotation.positions, rotation.table, direction});
}

void rotate_into_cache(const Tensor& q, const Tensor& k, const Tensor& v, const Rotation& rotation,
                       const RowIndex& rows, const Tensor& keys, const Tensor& values) {
  expect_shape("rope: positions", rotation.positions, q.rows(), 1, DType::kI32);
  expect(q.cols() % rotation.table.cols() == 0 && k.cols() % rotation.table.cols() == 0 &&
             k.cols() == v.cols() && q.rows() == k.rows(),
         "rope: q, k and v are not rows of heads of ", rotation.table.cols());
  expect_places_for(k, rows, keys);
  expect_places_for(v, rows, values);
  dispatch(q.device(),
           RotateIntoCache{q, k, v, {rotation.positions, rotation.table}, rows.index, keys, values});
}

Tensor rope_table(Device& device, int64_t positions, int64_t head_size, double base, double stretch) {
  constexpr double kTurns = 8192 / (2 * std::numbers::pi);
  expect(head_size % 2 == 0, "rope: the head size must be even");
  const int64_t half = head_size / 2;
  std::vector<float> table(positions * head_size);
  for (int64_t i = 0; i < half; ++i) {
    const double plain = std::pow(base, -static_cast<double>(i) / half);
    const double frequency =
        std::lerp(plain / stretch, plain, std::clamp((plain * kTurns - 1) / 3, 0.0, 1.0));
    for (int64_t position = 0; position < positions; ++position) {
      table[position * head_size + i] = std::cos(position * frequency);
      table[position * head_size + half + i] = std::sin(position * frequency);
    }
  }
  return upload(device, table, head_size);
}

void rope_in_place(const Tensor& x, const Tensor& positions, const Tensor& table) {
  expect_shape("rope: positions", positions, x.rows(), 1, DType::kI32);
  expect(x.cols() % table.cols() == 0, "rope: heads of ", table.cols(), " do not divide rows of ", x.cols());
  dispatch(x.device(), Rope{x, positions, table, 1});
  if (Tape::wants(x)) {
    Tape::record([positions, table, dx = x.gradient()] {
      dispatch(table.device(), Rope{dx.peek(), positions, table, -1});
    });
  }
}

}  // namespace dlm
