// The head's forward pass. In bf16, scoring runs on tensor cores (cuda_split_forward.cuh). The kernel here
// serves the rest, and picks tokens. Its block takes some rows of a slice of the tokens, with that slice of
// the table in shared memory. Four lanes share a row and read eight tokens each at a time. Every lane keeps a
// running softmax of its tokens in registers, so the loop has no shuffles or barriers.
//
// A row has one summary for each block along a chunk, which the same block of the next chunk carries on.
// After the last chunk, one warp a row merges them. Every sum has a fixed order.

#include "ops/head/cuda_chunks.cuh"
#include "ops/head/cuda_split_forward.cuh"

namespace dlm::head {
namespace {

constexpr int kThreads = 128, kLanesARow = 4, kRowsAtOnce = kThreads / kLanesARow;
// Tokens, as many as leave their rows of the table within 48 KiB.
template <int kLatent>
constexpr int kSlice = kLatent <= 16 ? 512 : 256;

template <int kLatent>
struct EightTokens {
  Latent<kLatent> table[8];
  TokenTerms terms[8];
  float padding[4];  // so that the four groups that a row's lanes read at once start in different banks
};

template <int kLatent>
struct SliceTerms {
  EightTokens<kLatent> groups[kSlice<kLatent> / 8];
};

// The outputs, and the operands that are not logit terms, cut to a chunk's rows.
HeadForward rows_in(const Chunk& chunk, HeadForward op) {
  for (View* view : {&op.targets, &op.cross_entropy, &op.estimate, &op.softmax, &op.draw.ids, &op.token}) {
    *view = chunk.rows_of(*view);
  }
  op.logits = chunk.terms;
  return op;
}

// One Philox block serves four tokens.
template <int kLatent>
__device__ __forceinline__ void choose(Summary<kLatent>& summary, const DrawRule<In>& draw, int row,
                                       const Float8& logits, int token) {
#pragma unroll
  for (int first = 0; first < 8; first += 4) {
    float noise[4] = {};
    if (draw.temperature != 0) {
      const RandomBlock random =
          draw.stream.block(draw.ids.integer(row, 0), draw.ids.integer(row, 1), (token + first) / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) noise[i] = -logf(-logf(to_uniform(random.word[i])));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      summary.consider(fmaf(draw.temperature, noise[i], logits[first + i]), token + first + i);
  }
}

// Turns eight products into logits, and takes those in.
template <int kLatent, bool kCapped>
__device__ __forceinline__ void read(Summary<kLatent>& summary, Float8& logits, const Latent<kLatent>& query,
                                     const EightTokens<kLatent>& group, Cap<kCapped> cap) {
  float top = -INFINITY;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const TokenTerms terms = group.terms[i];
    logits[i] = cap.logit(logits[i], terms, query.dot(group.table[i], terms.start)).value;
    top = fmaxf(top, logits[i]);
  }
  summary.raise_largest(top);
  // Keeping all eight rows of the table until here would take 128 registers. This makes nvcc load them again.
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float weight = relative_weight(logits[i], summary.largest);
    summary.sum += weight;
    summary.weighted.add(weight, group.table[i]);
  }
}

// `kept` has a row of Summary for each row of the chunk. A row past the end repeats the last, and is not
// kept.
template <int kLatent, bool kCapped>
__global__ void __launch_bounds__(kThreads, 2)
    summarize_slices(HeadForward op, In products, int first_token, InOut kept) {
  auto& slice = static_shared<SliceTerms<kLatent>>();
  const Cap<kCapped> cap(op.logits.cap);
  const int thread = static_cast<int>(threadIdx.x),
            slice_begin = static_cast<int>(blockIdx.x) * kSlice<kLatent>;
  const int tokens = min(kSlice<kLatent>, static_cast<int>(products.cols) - slice_begin),
            lane = thread % kLanesARow;
  for (int v = thread; v < kSlice<kLatent>; v += kThreads) {
    slice.groups[v / 8].table[v % 8] =
        v < tokens ? Latent<kLatent>::load(op.logits.table, slice_begin + v) : Latent<kLatent>{};
    slice.groups[v / 8].terms[v % 8] = cap.prepare(op.logits.bias, slice_begin + v, v < tokens);
  }
  __syncthreads();

  const int own_row = static_cast<int>(blockIdx.y) * kRowsAtOnce + thread / kLanesARow;
  const int row = min(own_row, static_cast<int>(products.rows) - 1);
  const auto query = Latent<kLatent>::load(op.logits.query, row);
  Summary<kLatent> summary;
#pragma unroll 1
  for (int first = 0; first < tokens; first += 8 * kLanesARow) {
    const int offset = first + 8 * lane;
    Float8 logits = load8(products, row, slice_begin + offset);
    read(summary, logits, query, slice.groups[offset / 8], cap);
    if (op.token) choose(summary, op.draw, row, logits, first_token + slice_begin + offset);
  }

  summary.template merge_lanes<kLanesARow>();
  if (lane != 0 || own_row != row) return;
  const int target = op.targets ? op.targets.integer(row) - first_token - slice_begin : -1;
  if (target >= 0 && target < tokens) {
    const EightTokens<kLatent>& group = slice.groups[target / 8];
    const TokenTerms terms = group.terms[target % 8];
    const float prior = query.dot(group.table[target % 8], terms.start);
    summary.target_logit = cap.logit(products.get(row, slice_begin + target), terms, prior).value;
  }
  summary.keep(kept, row, first_token > 0);
}

// If the softmax is one-hot, every weight was exactly 0 or 1. So the sum is 1, the estimate is that row of
// the table, and its cross-entropy is 0.
template <int kLatent>
__global__ void __launch_bounds__(kThreads) finish_rows(HeadForward op, In summaries, int slices) {
  const int64_t row = thread_in_grid() / kWarp;
  if (row >= op.softmax.rows) return;
  const auto* parts = reinterpret_cast<const Summary<kLatent>*>(summaries.row<float>(row));
  Summary<kLatent> whole;
  for (int slice = lane_index(); slice < slices; slice += kWarp) whole.merge(parts[slice]);
  whole.template merge_lanes<kWarp>();
  if (lane_index() != 0) return;

  op.softmax.put(row, 0, 1 / whole.sum);
  op.softmax.put(row, 1, whole.largest);
  if (op.targets) op.cross_entropy.put(row, 0, (whole.largest - whole.target_logit) + logf(whole.sum));
  if (op.token) op.token.integer(row) = whole.best_token;
  whole.weighted.scale(1 / whole.sum);
  if (op.estimate) whole.weighted.store(op.estimate, row);
}

bool is_split(const Cuda& gpu, const HeadForward& op, int64_t tokens) {
  return !op.token && suits_tensor_cores(gpu, op.logits, tokens);
}

template <int kLatent, bool kCapped>
void summarize(Cuda& gpu, const HeadForward& op, const Chunk& chunk, const InOut& summaries, int64_t slices) {
  const View& products = chunk.products;
  const auto launch = [&](auto kernel, Blocks blocks, double instructions_a_logit, const auto&... more) {
    gpu.launch(kernel, blocks, Threads{kThreads}, op, products, static_cast<int>(chunk.first_token),
               summaries, more...);
    gpu.state({.kind = Work::kHead,
               .bytes = products.bytes() + 2.0 * blocks.x * products.rows * sizeof(Summary<kLatent>),
               .instructions = instructions_a_logit * products.size()});
  };
  if constexpr (kLatent <= kSplitLatent) {
    static_assert(SplitSlice::kThreads == kThreads);
    const Blocks blocks{slices, ceil_div(products.rows, SplitSlice::kRows)};
    const auto launch_split = [&](int variant) {
      if constexpr (kLatent > 0) {
        if (variant == 1) {
          const Tensor groups(gpu, ceil_div(products.cols, kWarpTokens), sizeof(TokenGroup) / sizeof(float));
          gpu.launch(split_tokens<kCapped>, Blocks{groups.rows()}, Threads{kWarp}, op.logits, groups.view());
          return launch(summarize_split<kLatent, kCapped, true>, blocks, 23, groups.view());
        }
      }
      launch(summarize_split<kLatent, kCapped, false>, blocks, 23, In());
    };
    if (is_split(gpu, op, products.cols))
      return gpu.choose(site_of("forward", op.logits), kLatent > 0 ? 2 : 1, launch_split);
  }
  launch(summarize_slices<kLatent, kCapped>,
         {ceil_div(products.cols, kSlice<kLatent>), ceil_div(products.rows, kRowsAtOnce)},
         (op.token ? 105 : 24) + 2.6 * kLatent);
}

void forward(Cuda& gpu, const HeadForward& op) {
  with_variant(op.logits, [&]<int kLatent, bool kCapped>(std::integral_constant<int, kLatent>,
                                                         std::bool_constant<kCapped>) {
    // In bf16 the logits from 16 to 32 would come in steps of 0.125, and close tokens would tie.
    const Chunks chunks(op.logits, op.products, op.token ? DType::kF32 : op.logits.hidden.dtype);
    int64_t slices = ceil_div(chunks.tokens(), kSlice<kLatent>);
    if (is_split(gpu, op, chunks.tokens())) {  // four rounds of three blocks on each multiprocessor
      const int64_t down = std::max<int64_t>(1, ceil_div(chunks.rows(), SplitSlice::kRows));
      slices = std::clamp<int64_t>(12 * gpu.multiprocessors() / down, 1, slices);
    }
    const Tensor summaries(gpu, chunks.rows(), slices * int64_t{sizeof(Summary<kLatent>) / sizeof(float)});
    chunks.for_each(gpu, true, [&](const Chunk& chunk) {
      const HeadForward part = rows_in(chunk, op);
      summarize<kLatent, kCapped>(gpu, part, chunk, summaries, slices);
      if (!chunk.is_last) return;
      gpu.launch(finish_rows<kLatent>, Blocks{ceil_div(chunk.products.rows * kWarp, kThreads)},
                 Threads{kThreads}, part, summaries.view(), static_cast<int>(slices));
    });
  });
}

const bool registered = add_kernels<forward>("cuda");

}  // namespace
}  // namespace dlm::head
