#include "engine/cpu/rows.h"
#include "engine/cpu/thread_scratch.h"
#include "ops/head/cpu_draw.h"
#include "ops/matmul/matmul.h"
#include "ops/pick/pick.h"

// A task takes a row, and keeps its logits and their weights in its own cache, padded to whole blocks.
// Each block's top logit lets a cut pass over the many that it removes whole.
namespace dlm::DLM_SIMD {
namespace {

constexpr int kBlock = BestToken::kBlock;

struct Buffers {
  float *logits, *weights, *tops;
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

void penalise(const Pick& op, int64_t n) {
  const FilterRule<In>& filters = op.filters;
  float* h = op.h.row<float>(n);
  for_lanes(op.cap > 0 ? op.h.cols : 0,
            [&](int64_t v, int count) { store(h + v, op.cap * tanh(load(h + v, count) / op.cap), count); });
  for (int32_t i = filters.seen_ranges.integer(n, 0); i < filters.seen_ranges.integer(n, 1); ++i)
    h[filters.seen.integer(i)] = op.repeated(h[filters.seen.integer(i)]);
  if (filters.end >= 0 && filters.end < op.h.cols) h[filters.end] = op.ending(n, h[filters.end]);
}

// Leaves in h the probabilities of what is kept, if an estimate is wanted.
void pick_row(const Pick& op, int64_t n, const Buffers& row) {
  const int64_t blocks = ceil_div(op.h.cols, kBlock), size = blocks * kBlock;
  float* h = op.h.row<float>(n);
  std::fill(std::copy_n(h, op.h.cols, row.logits), row.logits + size, -INFINITY);
  for (int64_t block = 0; block < blocks; ++block) {
    const float* x = row.logits + block * kBlock;
    row.tops[block] =
        max(max(max(load(x), load(x + kLanes)), max(load(x + 2 * kLanes), load(x + 3 * kLanes))));
  }
  const float largest = *std::max_element(row.tops, row.tops + blocks);
  const auto weigh = [&](float sharpness) {
    for (int64_t v = 0; v < size; v += kLanes)
      store(row.weights + v, exp((max(load(row.logits + v), splat(kNever)) - largest) * sharpness));
  };
  const auto kept = [&](int64_t v, float least) {
    return load(row.logits + v) >= least ? load(row.weights + v) : Floats{};
  };
  const auto mass_from = [&](float least) {
    Floats mass{};
    for (int64_t v = 0; v < size; v += kBlock) {
      if (row.tops[v / kBlock] < least) continue;
      mass += (kept(v, least) + kept(v + kLanes, least)) +
              (kept(v + 2 * kLanes, least) + kept(v + 3 * kLanes, least));
    }
    return sum(mass);
  };
  float least = kNever;
  if (op.filters.top_k > 0 && op.filters.top_k < op.h.cols) {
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
  if (op.table) {
    const float share = 1 / mass_from(least);
    for_lanes(op.h.cols, [&](int64_t v, int count) { store(h + v, share * kept(v, least), count); });
  }

  BestToken best;
  for (int32_t first = 0, end = 0; first < size; first = end + kBlock) {
    for (end = first; end < size && row.tops[end / kBlock] >= least;) end += kBlock;
    for (float* x = row.logits + first; x < row.logits + end; x += kLanes)
      store(x, load(x) >= least ? load(x) : splat(-INFINITY));
    if (end > first) best.consider(op.draw, n, row.logits + first, first, end - first);
  }
  op.token.integer(n) = best.token;
}

void pick(Cpu& cpu, const Pick& op) {
  const ThreadScratch scratch(cpu, [size = round_up(op.h.cols, kBlock)](Carver& carver) {
    return Buffers{carver.take<float>(size), carver.take<float>(size), carver.take<float>(size / kBlock)};
  });
  cpu.for_rows(op.h.rows, op.h.cols, [&](int64_t n) { penalise(op, n); });
  Accum logits = op.h;
  logits.add = true;
  if (op.table) dispatch(cpu, Matmul{op.query, false, op.table, true, logits});
  cpu.for_rows(op.h.rows, 8 * op.h.cols, [&](int64_t n) { pick_row(op, n, scratch.mine()); });
  if (op.table) dispatch(cpu, Matmul{op.h, false, op.table, false, op.estimate});
}

const bool registered = add_kernels<pick>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
