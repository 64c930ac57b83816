#include "engine/cuda/kernel.cuh"
#include "ops/pick/pick.h"

// A block takes a row, and turns its h into logits in place. Every later pass reads them from the L2 cache.
namespace dlm {
namespace {

constexpr int kThreads = 256;

__device__ float make_logits(const Pick& op, int64_t n, float* logits) {
  const FilterRule<In>& filters = op.filters;
  const int thread = static_cast<int>(threadIdx.x);
  for (int v = thread; op.cap > 0 && v < op.h.cols; v += kThreads)
    logits[v] = op.cap * tanhf(logits[v] / op.cap);
  __syncthreads();
  for (int i = filters.seen_ranges.integer(n, 0) + thread; i < filters.seen_ranges.integer(n, 1);
       i += kThreads)
    logits[filters.seen.integer(i)] = op.repeated(logits[filters.seen.integer(i)]);
  __syncthreads();
  float largest = kNever;
  for (int v = thread; v < op.h.cols; v += kThreads) {
    float logit = v == filters.end ? op.ending(n, logits[v]) : logits[v];
    for (int d = 0; d < op.table.cols; d += 8) {
      const Float8 query = load8(op.query, n, d), entry = load8(op.table, v, d);
#pragma unroll
      for (int i = 0; i < 8; ++i) logit += query[i] * entry[i];
    }
    logits[v] = logit;
    largest = fmaxf(largest, logit);
  }
  return block_max(largest);
}

__global__ void pick_row(Pick op) {
  const int64_t n = blockIdx.x;
  const int thread = static_cast<int>(threadIdx.x), size = static_cast<int>(op.h.cols);
  float* logits = op.h.row<float>(n);
  const float largest = make_logits(op, n, logits);
  const auto mass_from = [&](float least, float sharpness) {
    float mass = 0;
    for (int v = thread; v < size; v += kThreads)
      mass += logits[v] >= least ? expf((logits[v] - largest) * sharpness) : 0;
    return block_sum(mass);
  };
  float least = kNever;
  if (op.filters.top_k > 0 && op.filters.top_k < size)
    least = largest_where([&](float cut) { return mass_from(cut, 0) >= op.filters.top_k; });
  if (op.filters.top_p < 1) {
    const float wanted = op.filters.top_p * mass_from(least, op.sharpness());
    least = fmaxf(least, largest_where([&](float cut) { return mass_from(cut, op.sharpness()) >= wanted; }));
  }
  const float all = mass_from(kNever, 1), kept = mass_from(least, 1);

  for (int d = 0; d < op.table.cols; d += 8) {
    Float8 sums{};
    for (int v = thread; v < size; v += kThreads) {
      if (logits[v] < least) continue;
      const Float8 entry = load8(op.table, v, d);
      const float weight = expf(logits[v] - largest) / kept;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] += weight * entry[i];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] = block_sum(sums[i]);
    if (thread == 0) store8(op.estimate, n, d, sums);
  }

  float best = -INFINITY;
  int token = 0;
  for (int v = thread; v < size; v += kThreads) {
    const float score = logits[v] >= least ? op.score(n, v, logits[v]) : -INFINITY;
    if (score > best) token = v;
    best = fmaxf(best, score);
  }
  const bool is_best = best == block_max(best);
  token = -block_max(is_best ? -token : -size);
  if (thread > 0) return;
  op.token.integer(n) = token;
  op.confidence.put(n, 0, 1 / all);
}

void pick(Cuda& gpu, const Pick& op) { gpu.launch(pick_row, Blocks{op.h.rows}, Threads{kThreads}, op); }

const bool registered = add_kernels<pick>("cuda");

}  // namespace
}  // namespace dlm
