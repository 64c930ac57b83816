// A block takes a slice of one row, eight logits to a thread, so that a few rows fill the GPU. The first
// kernel turns h into logits in place, and the later ones read them from the L2 cache.
//
// A cut is found a byte of its rank at a time. Each block makes a histogram of its slice's mass by that byte,
// among the logits that share the bytes found so far, and a small kernel picks the byte. Masses are integers,
// so their sums do not depend on the order of the atomics.

#include "engine/cuda/kernel.cuh"
#include "ops/pick/pick.h"

namespace dlm {
namespace {

constexpr int kThreads = 256, kSlice = 8 * kThreads, kBins = kThreads;
// A weight is at most 1, in two limbs of 20 bits: a slice's sum of either fits the 32 bits of a fast atomic.
constexpr int kLimbBits = 20;
constexpr int64_t kUnitMass = int64_t{1} << 2 * kLimbBits;

// What a slice says of its tokens.
struct alignas(16) Part {
  float weighted[kLargestLatent];  // Σ weight·table, over the kept
  float largest, all, kept, best_score;
  int best_token;
};

// Where the search for a row's cut stands.
struct Search {
  int64_t wanted;  // of the mass that shares `rank`'s bytes so far
  uint32_t rank;
  float least;  // the cuts that are finished
};

struct Scratch {
  InOut parts, searches, histograms;
  int slices;

  __device__ Part& part(int slice) const {
    return reinterpret_cast<Part*>(parts.row<float>(blockIdx.y))[slice];
  }
  __device__ Search& search() const { return *reinterpret_cast<Search*>(searches.row<int64_t>(blockIdx.y)); }
  __device__ int64_t& own_bin(int slice) const {
    return histograms.row<int64_t>(blockIdx.y)[slice * kBins + threadIdx.x];
  }
  __device__ float largest() const {
    float top = kNever;
    for (int slice = lane_index(); slice < slices; slice += kWarp) top = fmaxf(top, part(slice).largest);
    return warp_max(top);
  }
};

// A warp's lanes take neighbouring tokens. One that does not exist is below every cut.
__device__ int own_token(int i) { return static_cast<int>(blockIdx.x * kSlice + i * kThreads + threadIdx.x); }
__device__ float own_logit(const Pick& op, int i) {
  return own_token(i) < op.h.cols ? op.h.row<float>(blockIdx.y)[own_token(i)] : -INFINITY;
}

__global__ void make_logits(Pick op, Scratch scratch) {
  const FilterRule<In>& filters = op.filters;
  const int64_t n = blockIdx.y;
  float* logits = op.h.row<float>(n);
  for (int i = 0; op.cap > 0 && i < 8 && own_token(i) < op.h.cols; ++i)
    logits[own_token(i)] = op.cap * tanhf(logits[own_token(i)] / op.cap);
  __syncthreads();
  for (int i = filters.seen_ranges.integer(n, 0) + static_cast<int>(threadIdx.x);
       i < filters.seen_ranges.integer(n, 1); i += kThreads) {
    const int v = filters.seen.integer(i);
    if (v / kSlice == static_cast<int>(blockIdx.x)) logits[v] = op.repeated(logits[v]);
  }
  __syncthreads();
  float largest = kNever;
  for (int i = 0; i < 8 && own_token(i) < op.h.cols; ++i) {
    const int v = own_token(i);
    float logit = v == filters.end ? op.ending(n, logits[v]) : logits[v];
    for (int d = 0; d < op.table.cols; d += 8) {
      const Float8 query = load8(op.query, n, d), entry = load8(op.table, v, d);
#pragma unroll
      for (int j = 0; j < 8; ++j) logit += query[j] * entry[j];
    }
    logits[v] = logit == 0 ? 0 : logit;  // -0 has another rank
    largest = fmaxf(largest, logit);
  }
  largest = block_max(largest);
  if (threadIdx.x > 0) return;
  scratch.part(static_cast<int>(blockIdx.x)).largest = largest;
  if (blockIdx.x == 0) scratch.search() = {0, 0, kNever};
}

struct Histogram {
  uint32_t high[kBins], low[kBins];
};

// `shift` is the byte's place in the rank: 24 first. With no sharpness, each logit weighs 1.
__global__ void weigh_bytes(Pick op, Scratch scratch, int shift, float sharpness) {
  auto& bins = static_shared<Histogram>();
  bins.high[threadIdx.x] = bins.low[threadIdx.x] = 0;
  const Search search = scratch.search();
  const float largest = scratch.largest();
  __syncthreads();
  for (int i = 0; i < 8; ++i) {
    const float logit = own_logit(op, i);
    const uint32_t rank = rank_of(logit);
    if (!(logit >= search.least) || ((rank ^ search.rank) >> shift >> 8) != 0) continue;
    const int64_t mass = __float2ll_rn(expf((logit - largest) * sharpness) * kUnitMass);
    atomicAdd(&bins.high[rank >> shift & 0xFF], static_cast<uint32_t>(mass >> kLimbBits));
    atomicAdd(&bins.low[rank >> shift & 0xFF], static_cast<uint32_t>(mass & ((1 << kLimbBits) - 1)));
  }
  __syncthreads();
  scratch.own_bin(static_cast<int>(blockIdx.x)) =
      (int64_t{bins.high[threadIdx.x]} << kLimbBits) + bins.low[threadIdx.x];
}

struct Masses {
  int64_t of[kBins];
};

// A thread takes a byte. The one that wins is the highest from which on there is enough mass: `count` logits,
// or if that is 0, a `share` of the whole.
__global__ void choose_byte(Scratch scratch, int shift, int count, float share) {
  auto& masses = static_shared<Masses>();
  const Search search = scratch.search();
  int64_t own = 0, above = 0, total = 0;
  for (int slice = 0; slice < scratch.slices; ++slice) own += scratch.own_bin(slice);
  masses.of[threadIdx.x] = own;
  __syncthreads();
  for (unsigned byte = 0; byte < kBins; ++byte) {
    total += masses.of[byte];
    above += byte > threadIdx.x ? masses.of[byte] : 0;
  }
  const int64_t whole = count > 0 ? count * kUnitMass : __float2ll_rn(share * static_cast<float>(total));
  const int64_t wanted = shift < 24 ? search.wanted : max(int64_t{1}, min(whole, total));
  if (above >= wanted || above + own < wanted) return;
  const uint32_t rank = search.rank | threadIdx.x << shift;
  scratch.search() = shift > 0 ? Search{wanted - above, rank, search.least} : Search{0, 0, of_rank(rank)};
}

// Of the threads' candidates, the highest score, and then the lowest token.
__device__ int best_of_block(float& score, int token) {
  const float own = score;
  score = block_max(own);
  return -block_max(own == score ? -token : -INT32_MAX);
}

__global__ void summarize_slice(Pick op, Scratch scratch) {
  const float largest = scratch.largest(), least = scratch.search().least;
  Part& part = scratch.part(static_cast<int>(blockIdx.x));
  Float8 weights;
  float all = 0, kept = 0, best = -INFINITY;
  int token = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float logit = own_logit(op, i), weight = expf(logit - largest);
    const float score = logit >= least ? op.score(blockIdx.y, own_token(i), logit) : -INFINITY;
    weights[i] = logit >= least ? weight : 0;
    all += weight;
    kept += weights[i];
    if (score > best) token = own_token(i);
    best = fmaxf(best, score);
  }
  for (int d = 0; d < op.table.cols; d += 8) {
    Float8 sums{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Float8 entry = weights[i] > 0 ? load8(op.table, own_token(i), d) : Float8{};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums[j] += weights[i] * entry[j];
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[j] = block_sum(sums[j]);
    if (threadIdx.x == 0) store_vector(part.weighted + d, sums);
  }
  all = block_sum(all);
  kept = block_sum(kept);
  token = best_of_block(best, token);
  if (threadIdx.x > 0) return;
  part.all = all;
  part.kept = kept;
  part.best_score = best;
  part.best_token = token;
}

// A lane takes a column of the estimate.
__global__ void merge_slices(Pick op, Scratch scratch) {
  static_assert(kLargestLatent <= kWarp);
  const bool has_column = lane_index() < op.table.cols;
  float all = 0, kept = 0, weighted = 0, best = -INFINITY;
  int token = 0;
  for (int slice = 0; slice < scratch.slices; ++slice) {
    const Part& part = scratch.part(slice);
    all += part.all;
    kept += part.kept;
    if (has_column) weighted += part.weighted[lane_index()];
    if (part.best_score > best) token = part.best_token;
    best = fmaxf(best, part.best_score);
  }
  if (has_column) op.estimate.put(blockIdx.y, lane_index(), weighted / kept);
  if (lane_index() > 0) return;
  op.token.integer(blockIdx.y) = token;
  op.confidence.put(blockIdx.y, 0, 1 / all);
}

void pick(Cuda& gpu, const Pick& op) {
  const int64_t rows = op.h.rows, slices = ceil_div(op.h.cols, kSlice);
  const Tensor parts(gpu, rows, slices * int64_t{sizeof(Part) / sizeof(float)}),
      searches(gpu, rows, sizeof(Search) / sizeof(int64_t), DType::kI64),
      histograms(gpu, rows, slices * kBins, DType::kI64);
  const Scratch scratch{parts, searches, histograms, static_cast<int>(slices)};
  const auto over_slices = [&](auto kernel, double passes, auto... more) {
    gpu.launch(kernel, Blocks{slices, rows}, Threads{kThreads}, op, scratch, more...);
    gpu.state({.bytes = passes * op.h.bytes()});
  };
  const auto cut = [&](float sharpness, int count, float share) {
    for (int shift = 24; shift >= 0; shift -= 8) {
      over_slices(weigh_bytes, 1.5, shift, sharpness);  // with the histograms, written and read
      gpu.launch(choose_byte, Blocks{1, rows}, Threads{kBins}, scratch, shift, count, share);
    }
  };
  over_slices(make_logits, 2);
  if (op.filters.top_k > 0 && op.filters.top_k < op.h.cols) cut(0, op.filters.top_k, 1);
  if (op.filters.top_p < 1) cut(op.sharpness(), 0, op.filters.top_p);
  over_slices(summarize_slice, 1);
  gpu.launch(merge_slices, Blocks{1, rows}, Threads{kWarp}, op, scratch);
}

const bool registered = add_kernels<pick>("cuda");

}  // namespace
}  // namespace dlm
