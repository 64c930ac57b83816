#include "engine/cpu/rows.h"
#include "engine/cpu/simd_math.h"
#include "engine/cpu/thread_scratch.h"
#include "ops/pick/pick.h"

// A task takes a row, and keeps its logits and their weights in its own cache, padded to whole vectors.
namespace dlm::DLM_SIMD {
namespace {

struct Buffers {
  float *logits, *weights;
};

// The largest float at which `holds` is true, given that it is true at -∞ and false at +∞. It settles one bit
// of the float's rank at a time, which takes 32 passes over a row and no sorting.
template <class Test>
float largest_where(const Test& holds) {
  uint32_t rank = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    if (holds(of_rank(rank | bit))) rank |= bit;
  }
  return of_rank(rank);
}

float make_logits(const Pick& op, int64_t n, float* logits) {
  const int64_t size = op.h.cols;
  const FilterRule<In>& filters = op.filters;
  for_lanes(size, [&, h = Row(op.h, n)](int64_t v, int count) {
    store(logits + v, op.cap > 0 ? op.cap * tanh(h.load(v, count) / op.cap) : h.load(v, count));
  });
  std::fill(logits + size, logits + round_up(size, kLanes), kNever);
  for (int32_t i = filters.seen_ranges.integer(n, 0); i < filters.seen_ranges.integer(n, 1); ++i)
    logits[filters.seen.integer(i)] = op.repeated(logits[filters.seen.integer(i)]);
  if (filters.end >= 0 && filters.end < size) logits[filters.end] = op.ending(n, logits[filters.end]);
  for (int64_t v = 0; op.table && v < size; ++v) {
    Floats prior{};
    for_lanes(op.table.cols, [&](int64_t d, int count) {
      prior = fma(Row(op.query, n).load(d, count), Row(op.table, v).load(d, count), prior);
    });
    logits[v] += sum(prior);
  }
  return *std::max_element(logits, logits + size);
}

void pick_row(const Pick& op, int64_t n, const Buffers& row) {
  const int64_t size = op.h.cols;
  const float largest = make_logits(op, n, row.logits);
  const auto weigh = [&](float sharpness) {
    for (int64_t v = 0; v < size; v += kLanes)
      store(row.weights + v, exp((load(row.logits + v) - largest) * sharpness));
  };
  const auto mass_from = [&](float least) {
    Floats mass{};
    for (int64_t v = 0; v < size; v += kLanes)
      mass += load(row.logits + v) >= least ? load(row.weights + v) : Floats{};
    return sum(mass);
  };
  float least = kNever;
  if (op.filters.top_k > 0 && op.filters.top_k < size) {
    weigh(0);
    least = largest_where([&](float cut) { return mass_from(cut) >= op.filters.top_k; });
  }
  if (op.filters.top_p < 1) {
    weigh(op.sharpness());
    const float wanted = op.filters.top_p * mass_from(least);
    least = std::max(least, largest_where([&](float cut) { return mass_from(cut) >= wanted; }));
  }
  weigh(1);
  op.confidence.put(n, 0, 1 / mass_from(kNever));

  const float share = 1 / mass_from(least);
  float best = -INFINITY;
  int32_t token = 0;
  alignas(64) float estimate[kLargestLatent] = {};
  for (int32_t v = 0; v < size; ++v) {
    if (row.logits[v] < least) continue;
    for_lanes(op.table.cols, [&](int64_t d, int count) {
      add_lanes(estimate + d, row.weights[v] * Row(op.table, v).load(d, count));
    });
    const float score = op.score(n, v, row.logits[v]);
    if (score > best) token = v;
    best = std::max(best, score);
  }
  op.token.integer(n) = token;
  for (int64_t d = 0; d < op.table.cols; ++d) op.estimate.put(n, d, share * estimate[d]);
}

void pick(Cpu& cpu, const Pick& op) {
  const ThreadScratch scratch(cpu, [size = round_up(op.h.cols, kLanes)](Carver& carver) {
    return Buffers{carver.take<float>(size), carver.take<float>(size)};
  });
  cpu.for_rows(op.h.rows, 8 * op.h.cols, [&](int64_t n) { pick_row(op, n, scratch.mine()); });
}

const bool registered = add_kernels<pick>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
