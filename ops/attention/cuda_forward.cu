// Attention's forward pass. A block holds up to 128 query rows, 16 or 32 to a warp, and streams tiles of keys
// and values past them. Each row keeps its largest score so far, and its sums relative to that one. Warps
// share the tiles and nothing else.
//
// A short window over a long cache makes too few blocks to fill a GPU. Then several blocks split each walk,
// and a second kernel merges their results.

#include <algorithm>
#include <cfloat>

#include "ops/attention/cuda_blocks.cuh"

namespace dlm::flash {
namespace {

template <class Unit>
struct ForwardShared {
  QueryBlock<Unit> block;
  typename Unit::Held::Storage q;
};

// One row's softmax over the keys so far. Its sums are relative to a base, which is moved only when a score
// passes it by far. So after the first tile they seldom need rescaling.
struct RunningSoftmax {
  float base = -FLT_MAX;  // finite, so that a row that has met no key yet makes no NaN
  float sum = 0;          // of this lane's columns

  // Turns row r of `scores` into 2^(scale·score - base). If the base moves, it calls rescale(factor) for the
  // row's other sums.
  template <class Scores, class Rescale>
  __device__ __forceinline__ void advance(int r, float scale, Scores& scores, const Rescale& rescale) {
    constexpr float kHeadroom = 8;
    float top = scores(r, 0);
#pragma unroll
    for (int c = 1; c < Scores::kOwnColumns; ++c) top = fmaxf(top, scores(r, c));
    if (__any_sync(kAllLanes, scale * top > base + kHeadroom)) {
      top = scale * warp_max<kQuad>(top);
      const float moved = top > base + kHeadroom ? top : base, shrink = fast_exp2(base - moved);
      base = moved;
      sum *= shrink;
      rescale(shrink);
    }
#pragma unroll
    for (int c = 0; c < Scores::kOwnColumns; ++c) {
      scores(r, c) = fast_exp2(fmaf(scores(r, c), scale, -base));
      sum += scores(r, c);
    }
  }
};

// Turns the warp's rows of q in place, where the backward pass will want them too. q is aligned bf16. A lane
// takes eight pairs of each of its rows, and starts all their loads before it stores any.
template <class Unit>
__device__ __forceinline__ void turn_queries(const RotaryAttentionForward& op, const QueryRows& rows) {
  constexpr int kOwnRows = Unit::Sums::kOwnRows, kHalf = Unit::kHead / 2;
#pragma unroll 1
  for (int column = 8 * lane_in_quad(); column < kHalf; column += 8 * kQuad) {
    uint16_t* lines[kOwnRows];
    Float8 a[kOwnRows], b[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const Place place = rows.place(own_row<Unit::kSlabs>(r));
      uint16_t* line = op.q.row<uint16_t>(place.row) + place.head * Unit::kHead + column;
      const float* angles = angles_at(op.rotation, place) + column;
      const Float8 x = widen8(*reinterpret_cast<uint4*>(line)),
                   y = widen8(*reinterpret_cast<uint4*>(line + kHalf)), cosines = load_vector(angles),
                   sines = load_vector(angles + kHalf);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        a[r][i] = x[i] * cosines[i] - y[i] * sines[i];
        b[r][i] = x[i] * sines[i] + y[i] * cosines[i];
      }
      lines[r] = place.exists ? line : nullptr;
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      if (lines[r] == nullptr) continue;
      store_vector(lines[r], a[r]);
      store_vector(lines[r] + kHalf, b[r]);
    }
  }
  __syncwarp();
}

// y and log_sum hold one result for each split, one below the other. The rotation is optional, and for q
// alone.
template <class Unit>
__global__ void __launch_bounds__(Unit::kThreads, Unit::kBlocksAtOnce)
    attend(RotaryAttentionForward op, Grid grid) {
  constexpr int kOwnRows = Unit::Sums::kOwnRows;
  auto& shared = *dynamic_shared<ForwardShared<Unit>>();
  const QueryRows rows(op.mask, grid, Unit::kRows);
  if (!rows.place(0).exists) return;

  if (op.rotation.table) turn_queries<Unit>(op, rows);
  typename Unit::Held q(shared.q);
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r)
    q.load_row(r, rows.place(own_row<Unit::kSlabs>(r)).in(op.q, grid.head_size));

  typename Unit::Sums y;
  RunningSoftmax softmax[kOwnRows];
  const auto step = [&](auto steps, auto& k, auto& v, int offset, const auto& hide) {
    constexpr int kSteps = decltype(steps)::value;
    typename Unit::Scores scores[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) q.times_transposed(scores[i], k, offset + i * Unit::kStep);
    // Of two steps, the second's scores are made during the first's softmax.
    Unit::template await<kSteps - 1>(scores[0]);
    hide(scores[0], 0);
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r)
      softmax[r].advance(r, grid.scale * kLog2E, scores[0], [&](float factor) { y.scale_row(r, factor); });
    Unit::add_product(y, scores[0], v, offset);
    if constexpr (kSteps == 2) {
      // And the first's values are added during the second's softmax, so y is rescaled only afterwards.
      Unit::template await<1>(scores[1]);
      hide(scores[1], 1);
      float factors[kOwnRows] = {1, 1};
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r)
        softmax[r].advance(r, grid.scale * kLog2E, scores[1], [&](float factor) { factors[r] = factor; });
      Unit::await(y);
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) y.scale_row(r, factors[r]);
      Unit::add_product(y, scores[1], v, offset + Unit::kStep);
    }
    Unit::await(y);
  };
  stream_keys<Unit>(
      op, grid, rows, shared.block, [] {}, step);

  const View own_y = op.y.row_range(blockIdx.y * op.q.rows, op.q.rows);
  const View own_log_sum = op.log_sum.row_range(blockIdx.y * op.q.rows, op.q.rows);
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = shared.block.places[own_row<Unit::kSlabs>(r)];
    const float sum = warp_sum<kQuad>(softmax[r].sum);  // 0 if the row sees none of this split's keys
    y.store_row(r, sum == 0 ? 0 : 1 / sum, place.in(own_y, grid.head_size));
    if (place.exists && lane_in_quad() == 0) {
      *place.in(own_log_sum, 1).row<float>(0) = (softmax[r].base + log2f(sum)) * kLn2;
    }
  }
}

// y = Σ y_split·exp(log_sum_split - log_sum), in the order of the splits. A thread takes one element of
// the sequence that the grid's second axis names, so that the rows between sequences stay as they are.
__global__ void merge_splits(AttentionForward op, In split_y, In split_log_sum) {
  const Sequence sequence = op.mask.sequence(blockIdx.y);
  if (thread_in_grid() >= sequence.queries * op.y.cols) return;
  const int64_t row = sequence.first_query + thread_in_grid() / op.y.cols,
                column = thread_in_grid() % op.y.cols;
  const int64_t head = column / op.head_size;
  float largest = -INFINITY, sum = 0, y = 0;
  for (int64_t part = row; part < split_y.rows; part += op.y.rows) {
    largest = fmaxf(largest, split_log_sum.row<float>(part)[head]);
  }
  for (int64_t part = row; part < split_y.rows; part += op.y.rows) {
    const float weight = expf(split_log_sum.row<float>(part)[head] - largest);
    sum += weight;
    y = fmaf(weight, split_y.row<float>(part)[column], y);
  }
  op.y.put(row, column, y / sum);
  if (column % op.head_size == 0) op.log_sum.row<float>(row)[head] = largest + logf(sum);
}

// Enough splits for two blocks on each multiprocessor, while each has keys enough to pay for its merge.
int64_t count_splits(const Cuda& gpu, int64_t blocks, int64_t keys) {
  constexpr int64_t kKeysForASplit = 256, kMostSplits = 64;
  if (blocks == 0 || blocks >= gpu.multiprocessors()) return 1;
  return std::min({ceil_div(2 * gpu.multiprocessors(), blocks), ceil_div(keys, kKeysForASplit), kMostSplits});
}

template <class Unit>
void launch(Cuda& gpu, const RotaryAttentionForward& op) {
  const Grid grid(op, QueryRows::most(op), Unit::kRows);
  const int64_t blocks = grid.blocks(op.mask), splits = count_splits(gpu, blocks, op.mask.most_keys);
  const SharedBytes shared{sizeof(ForwardShared<Unit>)};
  if (splits == 1) return gpu.launch(attend<Unit>, Blocks{blocks}, Threads{Unit::kThreads}, shared, op, grid);

  // Each split would turn q once more.
  if (op.rotation.table) dispatch(gpu, Rope{op.q, op.rotation.positions, op.rotation.table, 1});
  constexpr int kMergeThreads = 128;
  const Tensor y(gpu, splits * op.y.rows, op.y.cols), log_sum(gpu, splits * op.y.rows, op.log_sum.cols);
  const RotaryAttentionForward split{{op.mask, op.head_size, op.q, op.k, op.v, y, log_sum}};
  gpu.launch(attend<Unit>, Blocks{blocks, splits}, Threads{Unit::kThreads}, shared, split, grid);
  const Blocks merges{ceil_div(op.mask.most_queries * op.y.cols, kMergeThreads), op.mask.sequences.rows};
  gpu.launch(merge_splits, merges, Threads{kMergeThreads}, op, split.y, split.log_sum);
}

template <int kHead>
void forward_up_to(Cuda& gpu, const RotaryAttentionForward& op) {
  using Short = TensorCores<kHead, 1, 64>;
  using Tall = TensorCores<kHead, kHead <= 64 ? 2 : 1, 64>;
  if (!suits_tensor_cores(gpu, op.head_size, {op.q, op.k, op.v}))
    return launch<Plain<kHead, kHead == 64 ? 8 : 4>>(gpu, op);
  if (QueryRows::most(op) <= Short::kRows) return launch<Short>(gpu, op);
  if (kHead < 64 || !gpu.has_warpgroups()) return launch<Tall>(gpu, op);
  const auto launch_unit = [&](auto unit) { launch<typename decltype(unit)::type>(gpu, op); };
  if constexpr (kHead == 64) {
    // 256 rows halve the keys' traffic. The last two overlap their softmax, and pay with fewer warps.
    choose_unit<Warpgroups<64, 2, 2, 3>, Warpgroups<64, 4, 1, 3>, Warpgroups<64, 1, 3, 2, 2>,
                Warpgroups<64, 2, 1, 3, 2>>(gpu, site_of("forward", op), launch_unit);
  } else if constexpr (kHead == 128) {
    // Two small blocks share no barrier, so one can multiply while the other does its softmax.
    choose_unit<Warpgroups<128, 2, 1, 3>, Warpgroups<128, 1, 2, 2>, Warpgroups<128, 2, 1, 2, 2>>(
        gpu, site_of("forward", op), launch_unit);
  }
}

void launch_for_head(Cuda& gpu, const RotaryAttentionForward& op) {
  const int64_t d = op.head_size;
  (d <= 32 ? forward_up_to<32> : d <= 64 ? forward_up_to<64> : forward_up_to<kLargestHead>)(gpu, op);
  state_work(gpu, op, 2);
}

void forward(Cuda& gpu, const AttentionForward& op) { launch_for_head(gpu, {op}); }

// Each row of q is loaded once, so attention turns it on the way; k, which many blocks read, has a pass of
// its own. In variant 1 that pass takes both.
void rotary_forward(Cuda& gpu, const RotaryAttentionForward& op) {
  const View& table = op.rotation.table;
  const bool can_turn = suits_tensor_cores(gpu, op.head_size, {op.q, op.k, op.v}) && !op.has_gaps &&
                        table.stride % 4 == 0 && reinterpret_cast<uintptr_t>(table.data) % 16 == 0;
  gpu.choose(site_of("rope", op), can_turn ? 2 : 1, [&](int variant) {
    if (!can_turn || variant == 1) return rotate_then_attend(gpu, op);
    dispatch(gpu, Rope{op.k, op.rotation.positions, table, 1});
    gpu.state({.bytes = -1.0 * op.k.bytes()});  // that op has counted the writing of k
    launch_for_head(gpu, op);
  });
}

const bool registered = add_kernels<forward, rotary_forward>("cuda");

}  // namespace
}  // namespace dlm::flash
