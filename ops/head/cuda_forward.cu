// The head's forward pass. A block takes some rows of a slice of the tokens, with that slice of the table in
// shared memory. Four lanes share a row and read eight tokens each at a time. Every lane keeps a running
// softmax of its tokens in registers, so the loop has no shuffles or barriers. In training a lane takes four
// rows at once, which share each load from the table.
//
// A row has one summary for each slice of a chunk, which the same slice of the next chunk carries on. After
// the last chunk, one warp a row merges them. Every sum has a fixed order.

#include "ops/head/cuda_chunks.cuh"
#include "ops/head/cuda_summary.cuh"

namespace dlm::head {
namespace {

constexpr int kThreads = 128, kLanesARow = 4, kRowsAtOnce = kThreads / kLanesARow;
constexpr int kTileRows = 4;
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

// Turns eight products of each row into logits, and takes those in.
template <int kLatent, bool kCapped, int kRows>
__device__ __forceinline__ void read(Summary<kLatent> (&summaries)[kRows], Float8 (&logits)[kRows],
                                     const Latent<kLatent> (&queries)[kRows],
                                     const EightTokens<kLatent>& group, Cap<kCapped> cap) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Latent<kLatent> entry = group.table[i];
    const TokenTerms terms = group.terms[i];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      logits[r][i] = cap.logit(logits[r][i], terms, queries[r].dot(entry, terms.start)).value;
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    float top = logits[r][0];
#pragma unroll
    for (int i = 1; i < 8; ++i) top = fmaxf(top, logits[r][i]);
    summaries[r].raise_largest(top);
  }
  // Keeping all eight rows of the table until here would take 128 registers. This makes nvcc load them again.
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Latent<kLatent> entry = group.table[i];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float weight = relative_weight(logits[r][i], summaries[r].largest);
      summaries[r].sum += weight;
      summaries[r].weighted.add(weight, entry);
    }
  }
}

// `kept` has a row of Summary for each row of the chunk. Several rows to a lane need whole vectors of bf16,
// and choose no token. A row past the end repeats the last, and is not kept.
template <int kLatent, bool kCapped, int kRows>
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

  const int first_row = static_cast<int>(blockIdx.y) * kRowsAtOnce * kRows + thread / kLanesARow;
  const auto row_of = [&](int r) {
    return min(first_row + r * kRowsAtOnce, static_cast<int>(products.rows) - 1);
  };
  const auto keeps = [&](int r) { return lane == 0 && first_row + r * kRowsAtOnce < products.rows; };
  const auto kept_for = [&](int r) -> auto& {
    return reinterpret_cast<Summary<kLatent>*>(kept.row<float>(row_of(r)))[blockIdx.x];
  };
  Latent<kLatent> queries[kRows];
  Summary<kLatent> summaries[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) queries[r] = Latent<kLatent>::load(op.logits.query, row_of(r));

#pragma unroll 1
  for (int first = 0; first < tokens; first += 8 * kLanesARow) {
    const int offset = first + 8 * lane;
    Float8 logits[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if constexpr (kRows == 1) {
        logits[r] = load8(products, row_of(r), slice_begin + offset);
      } else {
        const uint16_t* eight = products.row<uint16_t>(row_of(r)) + slice_begin + min(offset, tokens - 8);
        logits[r] = widen8(*reinterpret_cast<const uint4*>(eight));
      }
    }
    read(summaries, logits, queries, slice.groups[offset / 8], cap);
    if (kRows == 1 && op.token)
      choose(summaries[0], op.draw, row_of(0), logits[0], first_token + slice_begin + offset);
  }

#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    Summary<kLatent>& summary = summaries[r];
    summary.template merge_lanes<kLanesARow>();
    if (!keeps(r)) continue;
    const int target = op.targets ? op.targets.integer(row_of(r)) - first_token - slice_begin : -1;
    if (target >= 0 && target < tokens) {
      const EightTokens<kLatent>& group = slice.groups[target / 8];
      const TokenTerms terms = group.terms[target % 8];
      summary.target_logit = cap.logit(products.get(row_of(r), slice_begin + target), terms,
                                       queries[r].dot(group.table[target % 8], terms.start))
                                 .value;
    }
    if (first_token > 0) summary.merge(kept_for(r));
    kept_for(r) = summary;
  }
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

template <int kLatent, bool kCapped>
void summarize(Cuda& gpu, const HeadForward& op, const Chunk& chunk, const InOut& summaries) {
  constexpr int kRows = kLatent <= 16 ? kTileRows : 1;
  const View& products = chunk.products;
  const bool tiles = products.dtype == DType::kBf16 && products.cols % 8 == 0 && !op.token &&
                     products.rows > 2 * kRowsAtOnce;
  const Blocks blocks{ceil_div(products.cols, kSlice<kLatent>),
                      ceil_div(products.rows, kRowsAtOnce * (tiles ? kRows : 1))};
  gpu.launch(tiles ? summarize_slices<kLatent, kCapped, kRows> : summarize_slices<kLatent, kCapped, 1>,
             blocks, Threads{kThreads}, op, products, static_cast<int>(chunk.first_token), summaries);
  // Instructions for each logit, as counted in docs/cost-model.md.
  const double instructions = tiles ? 13 + 2.25 * kLatent : (op.token ? 105 : 24) + 2.6 * kLatent;
  gpu.state({.kind = Work::kHead,
             .bytes = products.bytes() + 2.0 * blocks.x * products.rows * sizeof(Summary<kLatent>),
             .instructions = instructions * products.size()});
}

void forward(Cuda& gpu, const HeadForward& op) {
  with_variant(op.logits, [&]<int kLatent, bool kCapped>(std::integral_constant<int, kLatent>,
                                                         std::bool_constant<kCapped>) {
    const Chunks chunks(op.logits, op.products);
    const int64_t slices = ceil_div(chunks.tokens(), kSlice<kLatent>);
    const Tensor summaries(gpu, chunks.rows(), slices * int64_t{sizeof(Summary<kLatent>) / sizeof(float)});
    chunks.for_each(gpu, true, [&](const Chunk& chunk) {
      const HeadForward part = rows_in(chunk, op);
      summarize<kLatent, kCapped>(gpu, part, chunk, summaries);
      if (!chunk.is_last) return;
      gpu.launch(finish_rows<kLatent>, Blocks{ceil_div(chunk.products.rows * kWarp, kThreads)},
                 Threads{kThreads}, part, summaries.view(), static_cast<int>(slices));
    });
  });
}

const bool registered = add_kernels<forward>("cuda");

}  // namespace
}  // namespace dlm::head
