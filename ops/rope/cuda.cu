#include "engine/cuda/elementwise.cuh"
#include "ops/rope/rope.h"

namespace dlm {
namespace {

// A thread owns both elements of eight pairs of one head, so it can turn them in place.
struct Pairs {
  int64_t half, col;
  Float8 a, b;

  __device__ Pairs(const In& x, int64_t row, int64_t head, int64_t half_head, int64_t first_col)
      : half(half_head),
        col(first_col),
        a(load8(part(x, 2 * head), row, col)),
        b(load8(part(x, 2 * head + 1), row, col)) {}

  __device__ View part(const View& x, int64_t index) const { return x.col_range(index * half, half); }

  __device__ void turn(const In& table, int32_t position, float direction) {
    const Float8 cosines = load8(part(table, 0), position, col), sines = load8(part(table, 1), position, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float sine = direction * sines[i], turned_a = a[i] * cosines[i] - b[i] * sine;
      b[i] = a[i] * sine + b[i] * cosines[i];
      a[i] = turned_a;
    }
  }

  __device__ void store(const Out& x, int64_t row, int64_t head) const {
    store8(part(x, 2 * head), row, col, a);
    store8(part(x, 2 * head + 1), row, col, b);
  }
};

// Each head counts as a row of d/2 pairs.
__global__ void rotate_pairs(Rope op, int64_t heads) {
  const auto [index, col] = place_of_thread(op.table.cols / 2);
  const int64_t row = index / heads, head = index % heads;
  if (row >= op.x.rows) return;
  Pairs pairs(op.x, row, head, op.table.cols / 2, col);
  pairs.turn(op.table, op.positions.integer(row), op.direction);
  pairs.store(op.x, row, head);
}

// A row's heads are counted through q, then k, then v.
__global__ void rotate_and_cache(RotateIntoCache op, int64_t query_heads, int64_t key_heads) {
  const int64_t half = op.rotation.table.cols / 2, heads = query_heads + 2 * key_heads;
  const auto [index, col] = place_of_thread(half);
  const int64_t row = index / heads, number = index % heads;
  if (row >= op.q.rows) return;
  const bool is_q = number < query_heads, is_v = number >= query_heads + key_heads;
  const int64_t head = is_q ? number : (number - query_heads) % key_heads;
  Pairs pairs(is_q ? View(op.q) : is_v ? View(op.v) : View(op.k), row, head, half, col);
  if (!is_v) pairs.turn(op.rotation.table, op.rotation.positions.integer(row), 1);
  pairs.store(is_q   ? View(op.q)
              : is_v ? View(op.values)
                     : View(op.keys),
              is_q ? row : op.index.integer(row), head);
}

void rotate(Cuda& gpu, const Rope& op) {
  const int64_t heads = op.x.cols / op.table.cols;
  launch_elementwise(gpu, rotate_pairs, op.x.rows * heads, op.table.cols / 2, op, heads);
}

void cache(Cuda& gpu, const RotateIntoCache& op) {
  const int64_t d = op.rotation.table.cols, query_heads = op.q.cols / d, key_heads = op.k.cols / d;
  launch_elementwise(gpu, rotate_and_cache, op.q.rows * (query_heads + 2 * key_heads), d / 2, op, query_heads,
                     key_heads);
}

const bool registered = add_kernels<rotate, cache>("cuda");

}  // namespace
}  // namespace dlm
