#pragma once

// The forward pass on tensor cores. A block takes 128 rows, 32 to a warp, and walks along its share of a
// chunk's tokens, with a slice of the table at a time in shared memory. It leaves one summary for each row.
//
// By default each block splits its slices itself, between two barriers. With kFetches the table has been
// split once for all blocks, and cp.async brings half a slice while the other half is in use.

#include "ops/head/cuda_split.cuh"
#include "ops/head/cuda_summary.cuh"

namespace dlm::head {

// What a warp needs of 32 tokens.
struct TokenGroup {
  SplitRow table[kWarpTokens];
  alignas(16) float bias[kWarpTokens];

  template <bool kPrior, bool kCapped>
  __device__ __forceinline__ void fill(const LogitTerms<In>& terms, int token, bool exists) {
    if (kPrior) table[place_of_token(token % kWarpTokens)].fill(terms.table, token, exists);
    bias[token % kWarpTokens] = Cap<kCapped>(terms.cap).prepare(terms.bias, token, exists).bias;
  }
};

// A warp makes one group.
template <bool kCapped>
__global__ void split_tokens(LogitTerms<In> terms, Out groups) {
  auto& group = static_shared<TokenGroup>();
  const int token = static_cast<int>(thread_in_grid());
  group.fill<true, kCapped>(terms, token, token < terms.table.rows);
  __syncwarp();
  copy_by_warp(groups.row<float>(blockIdx.x), group);
}

struct SplitSlice {
  static constexpr int kThreads = 128, kRows = kThreads, kGroups = 8, kStage = kGroups / 2;
  TokenGroup groups[kGroups];
  SplitRow queries[kRows];

  // Starts to copy the groups of `all` from `first` on, as far as `end`, into one half of the slice.
  __device__ __forceinline__ void fetch(int place, const In& all, int first, int end) {
    const int pieces = min(end - first, kStage) * static_cast<int>(sizeof(TokenGroup) / sizeof(uint4));
    for (int i = static_cast<int>(threadIdx.x); i < pieces; i += kThreads)
      cp_async_16(reinterpret_cast<uint4*>(&groups[place]) + i,
                  reinterpret_cast<const uint4*>(all.row<float>(first)) + i);
    cp_async_commit();
  }
};

// The running softmax of a warp's 16 rows. A quad agrees on each row's largest logit, since it shares the
// row of `weighted`.
template <bool kPrior>
struct SlabSummary {
  Square weighted;
  float largest[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {}, target_logit[2] = {};

  // Takes in the logits of 32 tokens. `target` counts from the lane's first.
  __device__ __forceinline__ void read(Square (&logits)[2], const int (&target)[2], const SplitRow* table) {
    float shrink[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float top = largest[r];
#pragma unroll
      for (int i = 0; i < 8; ++i) top = fmaxf(top, logits[i / 4](r, i % 4));
      if (static_cast<unsigned>(target[r]) <
          8) {  // a product, since nvcc makes a choice an index into local memory
#pragma unroll
        for (int i = 0; i < 8; ++i)
          target_logit[r] = fmaf(i == target[r] ? 1 : 0, logits[i / 4](r, i % 4), target_logit[r]);
      }
      if (kPrior) top = warp_max<kQuad>(top);
      shrink[r] = relative_weight(largest[r], top);
      largest[r] = top;
      sum[r] *= shrink[r];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& logit = logits[i / 4](r, i % 4);
        logit = relative_weight(logit, top);
        sum[r] += logit;
      }
    }
    if constexpr (kPrior) {
      Square added;  // apart, because tensor cores round a long sum towards zero
#pragma unroll
      for (int half = 0; half < 2; ++half)
        added.add_product(logits[half].template rounded<2>(),
                          Operand<>::load<false, false>(table + 16 * half));
#pragma unroll
      for (int i = 0; i < 8; ++i)
        weighted(i / 4, i % 4) = fmaf(weighted(i / 4, i % 4), shrink[i / 4], added(i / 4, i % 4));
    }
  }

  // All 32 lanes call it.
  template <int kLatent>
  __device__ __forceinline__ Summary<kLatent> of_row(int r) {
    Summary<kLatent> summary{{}, sum[r], largest[r], target_logit[r]};
#pragma unroll
    for (int d = 0; d < kLatent; ++d)
      summary.weighted.at[d] = d % 8 / 2 == lane_index() % kQuad ? weighted(r, d / 8 * 2 + d % 2) : 0;
    summary.template merge_lanes<kQuad>();
    return summary;
  }
};

// `kept` has a Summary for each row and each block along the tokens. A row past the end repeats the last.
template <int kLatent, bool kCapped, bool kFetches>
__global__ void __launch_bounds__(SplitSlice::kThreads, 3)
    summarize_split(HeadForward op, In products, int first_token, InOut kept, In groups) {
  constexpr bool kPrior = kLatent > 0;
  auto& slice = static_shared<SplitSlice>();
  const Cap<kCapped> cap(op.logits.cap);
  const int thread = static_cast<int>(threadIdx.x), own = 8 * (thread % kQuad),
            tokens = static_cast<int>(products.cols);
  const int share = static_cast<int>(round_up(ceil_div(tokens, gridDim.x), kWarpTokens));
  const int begin = static_cast<int>(blockIdx.x) * share, end = min(begin + share, tokens);
  const int block_row = static_cast<int>(blockIdx.y) * SplitSlice::kRows,
            last_row = static_cast<int>(products.rows) - 1;
  const int first_row = block_row + 2 * kSlab * warp_index() + lane_index() / kQuad;
  const int end_group = (end + kWarpTokens - 1) / kWarpTokens;
  if (kFetches) slice.fetch(0, groups, begin / kWarpTokens, end_group);
  if (kPrior) slice.queries[thread].fill(op.logits.query, min(block_row + thread, last_row), true);

  const uint16_t* lines[4];
  int targets[4];
  uint4 next[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int row = min(first_row + 8 * r, last_row);
    lines[r] = products.row<uint16_t>(row);
    const int target = op.targets ? op.targets.integer(row) - first_token : -1;
    targets[r] = (target < end ? target : -1) - own;
    next[r] = *reinterpret_cast<const uint4*>(lines[r] + min(begin + own, tokens - 8));
  }

  SlabSummary<kPrior> summaries[2];
#pragma unroll 1
  for (int token = begin; token < end; token += kWarpTokens) {
    const int place = (token - begin) / kWarpTokens % SplitSlice::kGroups;
    if (kFetches && place % SplitSlice::kStage == 0) {
      cp_async_wait<0>();
      __syncthreads();
      slice.fetch(place ^ SplitSlice::kStage, groups, token / kWarpTokens + SplitSlice::kStage, end_group);
    } else if (!kFetches && place == 0) {
      __syncthreads();
      for (int v = thread; v < SplitSlice::kGroups * kWarpTokens; v += SplitSlice::kThreads)
        slice.groups[v / kWarpTokens].fill<kPrior, kCapped>(op.logits, token + v, token + v < end);
      __syncthreads();
    }
    const TokenGroup& group = slice.groups[place];
    const Float8 bias = load_vector(&group.bias[own]);
    const float start = cap.prepare({}, 0, token + own < end).start;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      Square logits[2] = {Square::filled(start), Square::filled(start)};
      if constexpr (kPrior) {
        const auto query = Operand<>::load<true, true>(&slice.queries[kSlab * (2 * warp_index() + slab)]);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          logits[half].add_product(query, Operand<>::load<false, true>(&group.table[16 * half]));
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Float8 h = widen8(next[2 * slab + r]);
        next[2 * slab + r] =
            *reinterpret_cast<const uint4*>(lines[2 * slab + r] + min(token + kWarpTokens + own, tokens - 8));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float& logit = logits[i / 4](r, i % 4);
          logit = cap.logit(h[i], {bias[i]}, logit).value;
        }
      }
      summaries[slab].read(logits, {targets[2 * slab] - token, targets[2 * slab + 1] - token}, group.table);
    }
  }

  if (kFetches) cp_async_wait<0>();
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    Summary<kLatent> summary = summaries[r / 2].template of_row<kLatent>(r % 2);
    if (own == 0 && first_row + 8 * r <= last_row) summary.keep(kept, first_row + 8 * r, first_token > 0);
  }
}

}  // namespace dlm::head
