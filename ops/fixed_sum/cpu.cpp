#include "engine/cpu/rows.h"
#include "ops/fixed_sum/fixed_sum.h"

namespace dlm::DLM_SIMD {
namespace {

// Returns whether every value found a sum.
bool add_span(const FixedAdd& op, int64_t first, int64_t size) {
  using Longs = int64_t __attribute__((vector_size(8 * kLanes)));
  const float* values = op.x.row<float>(0) + first;
  int64_t* sums = op.sums.row<int64_t>(0) + first;
  Floats outside{};
  for_lanes(size, [&](int64_t i, int count) {
    const Floats x = load(values + i, count);
    const Ints inside = max(x, -x) < op.limit;
    outside += inside ? Floats{} : splat(1);
    // A float of 2²³ or more is an integer; adding 2²³ rounds a smaller one to the nearest.
    const Floats scaled = (inside ? x : Floats{}) * FixedSum::kScale,
                 rounder = scaled < 0 ? splat(-0x1p23f) : splat(0x1p23f);
    const Floats whole = max(scaled, -scaled) < 0x1p23f ? scaled + rounder - rounder : scaled;
    Longs totals{};
    if (!op.starts) std::memcpy(&totals, sums + i, count * sizeof(int64_t));
    totals += __builtin_convertvector(whole, Longs);
    std::memcpy(sums + i, &totals, count * sizeof(int64_t));
  });
  if (sum(outside) == 0) return true;
  bool is_sound = true;
  for (int64_t i = 0; i < size; ++i) is_sound &= fabsf(values[i]) < op.limit || op.add_coarsely(first + i);
  return is_sound;
}

void add(Cpu& cpu, const FixedAdd& op) {
  for_spans(cpu, op.x.cols, [&](int64_t first, int64_t size) {
    if (!add_span(op, first, size)) __atomic_store_n(&op.overflowed.integer(0), 1, __ATOMIC_RELAXED);
  });
}

void take(Cpu& cpu, const FixedTake& op) {
  for_spans(cpu, op.result.cols, [&](int64_t first, int64_t size) {
    const bool is_sound = (!op.x || add_span(op, first, size)) && op.overflowed.integer(0) == 0;
    const float scale = is_sound ? 1 / FixedSum::kScale : __builtin_nanf("");
    const int64_t* sums = op.sums.row<int64_t>(0) + first;
    float* result = op.result.row<float>(0) + first;
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) result[i] = static_cast<float>(sums[i]) * scale;
    for (int64_t i = std::max(first, op.first_wide()); i < first + size; ++i) op.take_coarse(i);
  });
}

const bool registered = add_kernels<add, take>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
