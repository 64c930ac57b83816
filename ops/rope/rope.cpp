#include "ops/rope/rope.h"

#include <algorithm>
#include <cmath>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_rope(Device&, const Rope& op) {
  return {.reads = {{"positions", op.positions},
                    {"table", op.table, std::min(op.table.rows, op.x.rows) * op.table.cols}},
          .updates = {{"x", op.x}},
          .flops = 3.0 * op.x.size()};
}

const bool described = describe_ops<describe_rope>();

}  // namespace

Tensor rope_table(Device& device, int64_t positions, int64_t head_size, double base) {
  expect(head_size % 2 == 0, "rope: the head size must be even");
  const int64_t half = head_size / 2;
  std::vector<float> table(positions * head_size);
  for (int64_t i = 0; i < half; ++i) {
    const double frequency = std::pow(base, -static_cast<double>(i) / half);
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
