#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/embedding/embedding.h"

namespace dlm {
namespace {

void forward(Reference&, const EmbeddingForward& op) {
  for (int64_t n = 0; n < op.y.rows; ++n) {
    const int32_t j = op.index.integer(n);
    for (int64_t c = 0; c < op.y.cols; ++c)
      at(op.y, n, c) = at_or(0, op.base, n, c) + (j < 0 ? 0 : at(op.table, j, c));
  }
}

void backward(Reference&, const EmbeddingBackward& op) {
  for (int64_t n = 0; n < op.dy.rows; ++n) {
    const int32_t j = op.index.integer(n);
    for (int64_t c = 0; j >= 0 && c < op.dy.cols; ++c) at(op.dtable, j, c) += at(op.dy, n, c);
  }
}

void scatter(Reference&, const ScatterRows& op) {
  for (int64_t n = 0; n < op.x.rows; ++n) {
    const In row = op.x.row_range(n, 1);
    std::memcpy(op.target.row_range(op.index.integer(n), 1).data, row.data, row.bytes());
  }
}

Case tokens(int64_t rows, int32_t vocabulary, int64_t cols, bool large = false) {
  const auto run = [=](Trial& t) {
    const RowIndex index(t.device(), Trial::integers(rows, -1, vocabulary - 1));
    t.output("y", embedding(t.parameter("table", vocabulary, cols, t.compute()), index, DType::kF32));
  };
  return {concat(rows, " of ", vocabulary, "x", cols), run, large};
}

void onto_base(Trial& t) {
  const Tensor table = t.input("table", 12, 40, t.compute());
  const RowIndex index(t.device(), Trial::integers(30, -1, 9));
  t.output("y", embedding(table, index, t.input("base", 30, 40, DType::kF32)));
}

void nothing_read(Trial& t) {
  t.output("y", embedding(t.input("table", 2, 8, t.compute()), RowIndex(t.device(), {-1, -1, -1})));
}

void scattered(Trial& t) {
  const Tensor target = t.constant(9, 21, t.compute());
  scatter_rows(t.constant(4, 30, t.compute()).col_range(9, 21), RowIndex(t.device(), {8, 0, 3, 4}), target);
  t.output("target", target);
  const Tensor tokens = zeros(t.device(), 4, 1, DType::kI32);
  scatter_rows(upload(t.device(), std::vector<int32_t>{5, -1, 70000}), RowIndex(t.device(), {3, 0, 1}),
               tokens);
  t.output("tokens", tokens);
}

std::vector<Case> cases() {
  return {tokens(1, 1, 1),        tokens(200, 5, 19),           tokens(900, 2, 8),
          tokens(150, 300, 128),  {"onto a base", onto_base},   {"nothing read", nothing_read},
          {"scatter", scattered}, tokens(2048, 8192, 768, true)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  return tokens(rows, sizes.count("vocabulary", 8192), cols);
}

const bool registered = add_kernels<forward, backward, scatter>(Reference::kKernels) &&
                        add_cases({"embedding", cases, true, sized});

}  // namespace
}  // namespace dlm
