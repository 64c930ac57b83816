#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/copy/copy.h"
#include "ops/rope/rope.h"

namespace dlm {
namespace {

void rotate(Reference&, const Rope& op) {
  const int64_t half = op.table.cols / 2;
  for (int64_t n = 0; n < op.x.rows; ++n) {
    const int32_t position = op.positions.integer(n);
    for (int64_t head = 0; head < op.x.cols; head += 2 * half) {
      for (int64_t i = 0; i < half; ++i) {
        const double cosine = at(op.table, position, i),
                     sine = op.direction * at(op.table, position, half + i);
        const double a = at(op.x, n, head + i), b = at(op.x, n, head + half + i);
        at(op.x, n, head + i) = a * cosine - b * sine;
        at(op.x, n, head + half + i) = a * sine + b * cosine;
      }
    }
  }
}

// The last head of each row stays as it is, like v in a fused projection.
Case shaped(int64_t rows, int64_t heads, int64_t head_size, bool large = false) {
  const auto run = [=](Trial& t) {
    const Tensor x = cast(t.input("x", rows, (heads + 1) * head_size, t.compute()), t.compute());
    rope_in_place(x.col_range(0, heads * head_size), upload(t.device(), Trial::integers(rows, 0, 99)),
                  rope_table(t.device(), 100, head_size, 10000));
    t.output("y", x);
  };
  return {concat(rows, "x", heads, "x", head_size), run, large};
}

// Three query heads share a key head, and the rows go to every second place of the cache, backwards.
Case cached(int32_t rows, int64_t head_size) {
  const auto run = [=](Trial& t) {
    const Tensor qkv = t.constant(rows, 10 * head_size, t.compute()),
                 keys = t.constant(2 * rows, 2 * head_size, t.compute()),
                 values = t.constant(2 * rows, 2 * head_size, t.compute());
    std::vector<int32_t> places(rows);
    for (int32_t n = 0; n < rows; ++n) places[n] = 2 * (rows - n) - 1;
    const Tensor q = qkv.col_range(0, 6 * head_size);
    rotate_into_cache(
        q, qkv.col_range(6 * head_size, 2 * head_size), qkv.col_range(8 * head_size, 2 * head_size),
        {upload(t.device(), Trial::integers(rows, 0, 99)), rope_table(t.device(), 100, head_size, 10000)},
        RowIndex(t.device(), places), keys, values);
    t.output("q", cast(q, t.compute()));
    t.output("keys", keys);
    t.output("values", values);
  };
  return {concat(rows, " rows of heads of ", head_size, " into a cache"), run};
}

std::vector<Case> cases() {
  return {shaped(1, 1, 2), shaped(7, 3, 10), shaped(90, 8, 32), shaped(5, 2, 128),
          shaped(2048, 24, 64, true)};
}

std::vector<Case> cache_cases() { return {cached(3, 10), cached(17, 64)}; }

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), heads = sizes.count("heads", 24, 1, 4096);
  return shaped(rows, heads, sizes.count("head_size", 64, 2, 4096));
}

Case sized_cache(Sizes& sizes) {
  const int32_t rows = sizes.count("rows", 17, 1, 1 << 16);
  return cached(rows, sizes.count("head_size", 64, 2, 4096));
}

const bool registered = add_kernels<rotate>(Reference::kKernels) && add_cases({"rope", cases, true, sized}) &&
                        add_cases({"rope_into_cache", cache_cases, true, sized_cache});

}  // namespace
}  // namespace dlm
