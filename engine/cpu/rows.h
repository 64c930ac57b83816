#pragma once

#include "engine/cpu/cpu.h"
#include "engine/cpu/simd.h"
#include "engine/tensor.h"

// What most CPU kernels are made of: rows read and written as floats, and sums down columns.
namespace dlm::DLM_SIMD {

// One row of an fp32 or bf16 view. The branch on its type is always predicted, and spares us compiling every
// kernel for every mix of types.
class Row {
 public:
  DLM_INLINE Row(const View& view, int64_t r, int64_t first_col = 0)
      : half_(view.dtype == DType::kBf16), add_(view.add) {
    if (view) data_ = static_cast<char*>(view.data) + (r * view.stride + first_col) * (half_ ? 2 : 4);
  }

  DLM_INLINE explicit operator bool() const { return data_ != nullptr; }

  DLM_INLINE Floats load(int64_t c, int count) const {
    return half_ ? widen(load_lanes<Halves>(data_ + 2 * c, count)) : load_lanes<Floats>(data_ + 4 * c, count);
  }
  DLM_INLINE Floats load_or(float absent, int64_t c, int count) const {
    return *this ? load(c, count) : splat(absent);
  }

  // For a row that is due next, or a kernel that is busy computing would leave the memory idle. No address
  // can fault, so an absent row needs no test.
  DLM_INLINE void prefetch(int64_t c) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(data_) + c * (half_ ? 2 : 4);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
  }

  // Honours `add`, and does nothing for an absent view.
  DLM_INLINE void store(int64_t c, int count, Floats values) const {
    if (!*this) return;
    if (add_) values += load(c, count);
    if (half_) {
      store_lanes(data_ + 2 * c, count, narrow(values));
    } else {
      store_lanes(data_ + 4 * c, count, values);
    }
  }

 private:
  char* data_ = nullptr;
  bool half_, add_;
};

DLM_INLINE Row row_after(const View& view, int64_t r, int64_t first_col = 0) {
  return {view, std::min(r + 1, view.rows - 1), first_col};
}

// Calls body(c, count) for each vector of a row; `count` is kLanes for all but the last.
template <class Body>
DLM_INLINE void for_lanes(int64_t cols, const Body& body) {
  int64_t c = 0;
  for (; c + kLanes <= cols; c += kLanes) body(c, kLanes);
  if (c < cols) body(c, static_cast<int>(cols - c));
}

// The sum over a row, where add(c, count, total) returns `total` with one more vector in it. Four
// totals take turns, since each addition waits for the one before.
template <class Add>
DLM_INLINE float sum_lanes(int64_t cols, const Add& add) {
  constexpr int64_t kTotals = 4;
  Floats totals[kTotals] = {};
  int64_t c = 0;
  for (; c + kTotals * kLanes <= cols; c += kTotals * kLanes) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < kTotals; ++i) totals[i] = add(c + i * kLanes, kLanes, totals[i]);
  }
  for_lanes(cols - c, [&](int64_t rest, int count) { totals[0] = add(c + rest, count, totals[0]); });
  return sum((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

DLM_INLINE void add_lanes(float* sums, Floats values) { store(sums, load(sums) + values); }

// Runs body(row, sums) for each row, which adds that row's part to `width` column sums. Rows are summed in
// fixed chunks and the chunks in order, so the bits do not depend on the threads.
class ColumnSums {
 public:
  template <class Body>
  ColumnSums(Cpu& cpu, int64_t rows, int64_t width, const Body& body)
      : cpu_(cpu), partial_(cpu, ceil_div(rows, kChunk), round_up(width, kLanes)) {
    const View partial = partial_;
    cpu.for_rows(partial.rows, kChunk * width, [&](int64_t chunk) {
      float* sums = partial.row<float>(chunk);
      std::fill_n(sums, partial.cols, 0.f);
      for (int64_t row = chunk * kChunk; row < std::min(rows, (chunk + 1) * kChunk); ++row) body(row, sums);
    });
  }

  // Into row 0 of `target`, from column `first` of the sums on, which must be a multiple of kLanes.
  void store_into(const Accum& target, int64_t first = 0) const {
    const View partial = partial_;
    cpu_.parallel_for(target ? 1 : 0, [&](int64_t) {
      for_lanes(target.cols, [&](int64_t c, int count) {
        Floats total{};
        for (int64_t chunk = 0; chunk < partial.rows; ++chunk)
          total += load(partial.row<float>(chunk) + first + c);
        Row(target, 0).store(c, count, total);
      });
    });
  }

 private:
  static constexpr int64_t kChunk = 32;
  Cpu& cpu_;
  Tensor partial_;
};

// Runs body(first, count) over a flat buffer, in spans whose borders do not depend on the threads.
constexpr int64_t kSpan = 4096;
template <class Body>
void for_spans(Cpu& cpu, int64_t size, const Body& body) {
  cpu.for_rows(ceil_div(size, kSpan), kSpan,
               [&](int64_t span) { body(span * kSpan, std::min(kSpan, size - span * kSpan)); });
}

}  // namespace dlm::DLM_SIMD
