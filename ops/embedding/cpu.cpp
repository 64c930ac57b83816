#include "engine/cpu/rows.h"
#include "ops/embedding/embedding.h"

namespace dlm::DLM_SIMD {
namespace {

void forward(Cpu& cpu, const EmbeddingForward& op) {
  cpu.for_rows(op.y.rows, op.y.cols, [&](int64_t n) {
    const auto entry_of = [&](int64_t row) {
      const int32_t j = op.index.integer(row);
      return Row(j < 0 ? View{} : op.table, j);
    };
    const Row entry = entry_of(n), next = entry_of(std::min(n + 1, op.y.rows - 1)), base(op.base, n),
              y(op.y, n), next_y = row_after(op.y, n);
    for_lanes(op.y.cols, [&](int64_t c, int count) {
      next.prefetch(c);
      next_y.prefetch(c);
      y.store(c, count, base.load_or(0, c, count) + entry.load_or(0, c, count));
    });
  });
}

// One task owns each table row that was read, and sums its readers in order.
void backward(Cpu& cpu, const EmbeddingBackward& op) {
  cpu.for_rows(op.runs.rows - 1, op.dy.cols, [&](int64_t run) {
    const int32_t first = op.runs.integer(run), end = op.runs.integer(run + 1);
    const int32_t reader = op.readers.integer(first),
                  next = op.readers.integer(std::min<int64_t>(end, op.readers.rows - 1));
    const Row dy(op.dy, reader), dtable(op.dtable, op.index.integer(reader)), next_dy(op.dy, next),
        next_dtable(op.dtable, op.index.integer(next));
    for_lanes(op.dy.cols, [&](int64_t c, int count) {
      next_dy.prefetch(c);
      next_dtable.prefetch(c);
      Floats total = dy.load(c, count);
      for (int32_t i = first + 1; i < end; ++i) total += Row(op.dy, op.readers.integer(i)).load(c, count);
      dtable.store(c, count, total);
    });
  });
}

void scatter(Cpu& cpu, const ScatterRows& op) {
  cpu.for_rows(op.x.rows, op.x.cols, [&](int64_t n) {
    std::memcpy(op.target.row_range(op.index.integer(n), 1).data, op.x.row_range(n, 1).data,
                op.x.cols * size_of(op.x.dtype));
  });
}

const bool registered = add_kernels<forward, backward, scatter>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
