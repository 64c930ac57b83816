// The head's forward pass. A block takes 64 rows of a slice of 256 tokens, with that slice of the table in
// shared memory. Four lanes share a row and read eight tokens each at a time. Every lane keeps a running
// softmax of its tokens in registers, so the loop has no shuffles or barriers.
//
// A row has one summary for each slice of a chunk, which the same slice of the next chunk carries on. After
// the last chunk, one warp a row merges them. Every sum has a fixed order.

#include <cfloat>

#include "ops/head/cuda_logits.cuh"

namespace dlm::head {
namespace {

constexpr int kThreads = 256, kLanesARow = 4, kBlockRows = kThreads / kLanesARow, kSlice = 256;

// All that the outputs need to know of some of a row's tokens.
template <int kLatent>
struct Summary {
  Latent<kLatent> weighted{};  // Σ exp(logit - largest)·table
  float sum = 0;               // Σ exp(logit - largest)
  float largest = -FLT_MAX;    // finite, so that merging two empty summaries makes no NaN
  float target_logit = 0;      // 0 unless the target is among the tokens
  float best_score = -INFINITY;
  int best_token = 0;

  __device__ void raise_largest(float candidate) {
    const float top = fmaxf(largest, candidate), shrink = relative_weight(largest, top);
    weighted.scale(shrink);
    sum *= shrink;
    largest = top;
  }

  __device__ void consider(float score, int token) {
    if (score > best_score || (score == best_score && token < best_token)) {
      best_score = score;
      best_token = token;
    }
  }

  __device__ void merge(const Summary& other) {
    raise_largest(other.largest);
    const float weight = relative_weight(other.largest, largest);
    weighted.add(weight, other.weighted);
    sum = fmaf(weight, other.sum, sum);
    target_logit += other.target_logit;
    consider(other.best_score, other.best_token);
  }

  // Over each run of kWidth lanes. All 32 call it.
  template <int kWidth>
  __device__ void merge_lanes() {
#pragma unroll 1
    for (int distance = 1; distance < kWidth; distance *= 2) {
      const auto swap = [distance](auto value) { return __shfl_xor_sync(kAllLanes, value, distance); };
      Summary other{{}, swap(sum), swap(largest), swap(target_logit), swap(best_score), swap(best_token)};
#pragma unroll
      for (int d = 0; d < kLatent; ++d) other.weighted.at[d] = swap(weighted.at[d]);
      merge(other);
    }
  }
};

template <int kLatent>
struct SliceTerms {
  // The biases also pad a group, so the four that a row's lanes read at once start in different banks.
  struct EightTokens {
    Latent<kLatent> table[8];
    float bias[8];
  } groups[kSlice / 8];
};

// The outputs, and the operands that are not logit terms, cut to a chunk's rows.
HeadForward rows_in(const Chunk& chunk, HeadForward op) {
  for (View* view : {&op.targets, &op.cross_entropy, &op.estimate, &op.softmax, &op.draw.ids, &op.token}) {
    *view = chunk.rows_of(*view);
  }
  op.logits = chunk.terms;
  return op;
}

// One row's way through its tokens. It goes four at a time: one Philox block serves four, and their rows of
// the table stay in registers between the prior and the estimate.
template <int kLatent>
struct RowReader {
  const HeadForward& op;
  int row;
  Cap cap{op.logits.cap};
  Latent<kLatent> query = Latent<kLatent>::load(op.logits.query, row);
  int target = op.targets ? op.targets.integer(row) : -1;

  __device__ __forceinline__ void choose(Summary<kLatent>& summary, const float (&logits)[4],
                                         int token) const {
    float noise[4] = {};
    if (op.draw.temperature != 0) {
      const RandomBlock random =
          op.draw.stream.block(op.draw.ids.integer(row, 0), op.draw.ids.integer(row, 1), token / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) noise[i] = -logf(-logf(to_uniform(random.word[i])));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) summary.consider(fmaf(op.draw.temperature, noise[i], logits[i]), token + i);
  }

  // Takes in the tokens from `token` on, of which the first `count` exist.
  __device__ __forceinline__ void read(Summary<kLatent>& summary, const float (&products)[4],
                                       const Latent<kLatent>* table, const float* bias, int token,
                                       int count) const {
    float logits[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float logit = cap.logit(products[i], bias[i], query.dot(table[i])).value;
      logits[i] = i < count ? logit : -INFINITY;
      if (token + i == target) summary.target_logit = logit;
    }
    summary.raise_largest(fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3])));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = relative_weight(logits[i], summary.largest);
      summary.sum += weight;
      summary.weighted.add(weight, table[i]);
    }
    if (op.token) choose(summary, logits, token);
  }
};

// `summaries` has a row of Summary for each row of the chunk.
template <int kLatent>
__global__ void __launch_bounds__(kThreads, kLatent <= 16 ? 2 : 1)
    summarize_slices(HeadForward op, In products, int first_token, InOut summaries) {
  static_assert(kSlice == kThreads, "a thread loads one token's terms");
  auto& slice = static_shared<SliceTerms<kLatent>>();
  const int thread = static_cast<int>(threadIdx.x), slice_begin = static_cast<int>(blockIdx.x) * kSlice;
  const int tokens = min(kSlice, static_cast<int>(products.cols) - slice_begin);
  slice.groups[thread / 8].table[thread % 8] =
      thread < tokens ? Latent<kLatent>::load(op.logits.table, slice_begin + thread) : Latent<kLatent>{};
  slice.groups[thread / 8].bias[thread % 8] =
      thread < tokens && op.logits.bias ? op.logits.bias.row<float>(0)[slice_begin + thread] : 0;
  __syncthreads();

  const int row = static_cast<int>(blockIdx.y) * kBlockRows + thread / kLanesARow, lane = thread % kLanesARow;
  const bool is_keeper = row < products.rows && lane == 0;
  const auto kept = [&]() -> auto& {
    return reinterpret_cast<Summary<kLatent>*>(summaries.row<float>(row))[blockIdx.x];
  };
  Summary<kLatent> summary;
  if (is_keeper && first_token > 0) summary = kept();

  if (row < products.rows) {
    const RowReader<kLatent> reader{op, row};
    for (int offset = 8 * lane; offset < tokens; offset += 8 * kLanesARow) {
      const auto& group = slice.groups[offset / 8];
      const Float8 h = load8(products, row, slice_begin + offset);
#pragma unroll
      for (int i = 0; i < 8; i += 4) {
        reader.read(summary, {h[i], h[i + 1], h[i + 2], h[i + 3]}, group.table + i, group.bias + i,
                    first_token + slice_begin + offset + i, tokens - offset - i);
      }
    }
  }
  summary.template merge_lanes<kLanesARow>();
  if (is_keeper) kept() = summary;
}

// If the softmax is one-hot, every weight was exactly 0 or 1. So the sum is 1, the estimate is that row of
// the table, and its cross-entropy is 0.
template <int kLatent>
__global__ void __launch_bounds__(kThreads) finish_rows(HeadForward op, In summaries, int slices) {
  const int64_t row = thread_in_grid() / kWarp;
  if (row >= op.softmax.rows) return;
  const auto* parts = reinterpret_cast<const Summary<kLatent>*>(summaries.row<float>(row));
  Summary<kLatent> whole;
  if (lane_index() < slices) whole = parts[lane_index()];
  whole.template merge_lanes<kWarp>();
  if (lane_index() != 0) return;

  op.softmax.put(row, 0, 1 / whole.sum);
  op.softmax.put(row, 1, whole.largest);
  if (op.targets) op.cross_entropy.put(row, 0, (whole.largest - whole.target_logit) + logf(whole.sum));
  if (op.token) op.token.integer(row) = whole.best_token;
  whole.weighted.scale(1 / whole.sum);
  if (op.estimate) whole.weighted.store(op.estimate, row);
}

template <int kLatent>
void forward_up_to(Cuda& gpu, const HeadForward& op) {
  static_assert(kChunkTokens <= kWarp * kSlice, "a lane finishes one slice");
  const int64_t slices = ceil_div(std::min(op.logits.weight.rows, kChunkTokens), kSlice);
  const Tensor summaries(gpu, std::min(op.softmax.rows, kChunkRows),
                         slices * int64_t{sizeof(Summary<kLatent>) / sizeof(float)});
  for_each_chunk(gpu, op.logits, [&](const Chunk& chunk) {
    const HeadForward part = rows_in(chunk, op);
    const View& products = chunk.products;
    gpu.launch(summarize_slices<kLatent>,
               Blocks{ceil_div(products.cols, kSlice), ceil_div(products.rows, kBlockRows)},
               Threads{kThreads}, part, products, static_cast<int>(chunk.first_token), summaries.view());
    gpu.state({.kind = Work::kHead,
               .bytes = 1.0 * products.bytes() + 2.0 * summaries.view().bytes(),
               .instructions = 60.0 * products.size()});
    if (!chunk.is_last) return;
    gpu.launch(finish_rows<kLatent>, Blocks{ceil_div(products.rows * kWarp, kThreads)}, Threads{kThreads},
               part, summaries.view(), static_cast<int>(slices));
  });
}

void forward(Cuda& gpu, const HeadForward& op) {
  if (!op.logits.table) return forward_up_to<0>(gpu, op);
  if (op.logits.table.cols <= 16) return forward_up_to<16>(gpu, op);
  forward_up_to<kLargestLatent>(gpu, op);
}

const bool registered = add_kernels<forward>("cuda");

}  // namespace
}  // namespace dlm::head
