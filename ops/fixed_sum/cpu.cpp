#include "engine/cpu/rows.h"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm::DLM_SIMD {
namespace {

using Longs = int64_t __attribute__((vector_size(8 * kLanes)));

// Some of the sums, from element i on, with x's terms. Clears `is_sound` if a term found no sum.
DLM_INLINE void add_terms(const FixedAdd& op, int64_t i, int count, Longs& totals, bool& is_sound) {
  if (!op.starts) std::memcpy(&totals, op.sums.row<int64_t>(0) + i, count * sizeof(int64_t));
  if (!op.x) return;
  const Floats x = load(op.x.row<float>(0) + i, count);
  const Ints inside = max(x, -x) < op.limit;
  // A float of 2²³ or more is an integer; adding 2²³ rounds a smaller one to the nearest.
  const Floats scaled = (inside ? x : Floats{}) * FixedSum::kScale,
               rounder = scaled < 0 ? splat(-0x1p23f) : splat(0x1p23f);
  totals +=
      __builtin_convertvector(max(scaled, -scaled) < 0x1p23f ? scaled + rounder - rounder : scaled, Longs);
  if (max(inside ? Floats{} : splat(1)) == 0) return;
  for (int lane = 0; lane < count; ++lane) is_sound &= inside[lane] != 0 || op.add_coarsely(i + lane);
}

void add(Cpu& cpu, const FixedAdd& shared) {
  for_spans(cpu, shared.x.cols, [&](int64_t first, int64_t size) {
    const FixedAdd op = shared;  // which the stores cannot alias
    bool is_sound = true;
    for_lanes(size, [&](int64_t i, int count) {
      Longs totals{};
      add_terms(op, first + i, count, totals, is_sound);
      std::memcpy(op.sums.row<int64_t>(0) + first + i, &totals, count * sizeof(int64_t));
    });
    if (!is_sound) __atomic_store_n(&op.overflowed.integer(0), 1, __ATOMIC_RELAXED);
  });
}

void take(Cpu& cpu, const FixedTake& shared) {
  for_spans(cpu, shared.result.cols, [&](int64_t first, int64_t size) {
    const FixedTake op = shared;
    bool is_sound = op.overflowed.integer(0) == 0;
    for_lanes(size, [&](int64_t i, int count) {
      Longs totals{};
      add_terms(op, first + i, count, totals, is_sound);
      store(op.result.row<float>(0) + first + i,
            __builtin_convertvector(totals, Floats) * (is_sound ? 1 / FixedSum::kScale : NAN), count);
    });
    for (int64_t i = std::max(first, op.first_wide()); i < first + size; ++i) op.take_coarse(i);
  });
}

const bool registered = add_kernels<add, take>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
