#pragma once

// What the three attention kernels share: which rows a block holds, and its loop over the live tiles. Each
// kernel is written once over a `Unit`, Plain, TensorCores or Warpgroups, which moves tiles and multiplies
// them.

#include <bit>
#include <numbers>

#include "ops/attention/attention.h"
#include "ops/attention/cuda_plain.cuh"
#include "ops/attention/cuda_spans.cuh"
#include "ops/attention/cuda_tensor_cores.cuh"
#include "ops/attention/cuda_warpgroups.cuh"

namespace dlm::flash {

// Softmax works in base 2, where the exponential is one instruction.
constexpr float kLog2E = std::numbers::log2e_v<float>, kLn2 = std::numbers::ln2_v<float>;

// For the cost model, once the scratch is taken. A product is 2d FLOPs for each visible pair and head.
template <class Op>
void state_work(Cuda& gpu, const Op& op, int products) {
  if (Tally* tally = gpu.tally())
    tally->state(
        {Work::kAttention, 2.0 * products * op.mask.pairs * op.q.cols, tally->described().bytes, op.q.dtype});
}

// The name of a site, for sequences of about this length.
template <class Op>
std::string site_of(const char* kernel, const Op& op) {
  return concat("attention.", kernel, ".", op.head_size, ".keys", std::bit_ceil<uint32_t>(op.mask.most_keys));
}

// A site whose variants are these units. Calls launch(std::type_identity<Unit>()) for one of them.
template <class... Units, class Launch>
void choose_unit(Cuda& gpu, const std::string& site, const Launch& launch) {
  gpu.choose(site, sizeof...(Units),
             [&](int variant) { ((variant-- == 0 ? launch(std::type_identity<Units>()) : void()), ...); });
}

// A block takes one share of the rows of one key head of one sequence. Blocks that read the same keys are
// neighbours in the grid, so they find them in the L2 cache.
struct Grid {
  int shares, key_heads;
  int sharing;  // query heads for each key head
  int head_size;
  float scale;  // 1 / sqrt(head_size)

  template <class Op>
  Grid(const Op& op, int64_t most_rows, int block_rows)
      : shares(static_cast<int>(ceil_div(most_rows, block_rows))),
        key_heads(static_cast<int>(op.k.cols / op.head_size)),
        sharing(static_cast<int>(op.q.cols / op.k.cols)),
        head_size(static_cast<int>(op.head_size)),
        scale(1 / std::sqrt(static_cast<float>(head_size))) {}

  int64_t blocks(const MaskView& mask) const { return mask.sequences.rows * key_heads * shares; }
  __device__ int share() const { return static_cast<int>(blockIdx.x % shares); }
  __device__ int key_head() const { return static_cast<int>(blockIdx.x / shares % key_heads); }
  __device__ int sequence() const { return static_cast<int>(blockIdx.x / shares / key_heads); }

  // A sequence's rows of one head of k or v, and of q or dy.
  __device__ View keys_of(const View& view, const Sequence& s) const {
    return view.block(s.first_key, s.keys, key_head() * head_size, head_size);
  }
  __device__ View queries_of(const View& view, const Sequence& s, int head) const {
    return view.block(s.first_query, s.queries, head * head_size, head_size);
  }
};

// Where one of a block's rows lies in the operands. A row past its sequence's end points into the last one.
struct Place {
  int row, head;
  bool exists;

  // Its part of a view with `width` columns for each head: no columns if it does not exist.
  __device__ View in(const View& view, int width) const {
    return view.block(row, 1, head * width, exists ? width : 0);
  }
};

__device__ __forceinline__ const float* angles_at(const RotationTerms<In>& rotation, const Place& place) {
  return rotation.table.row<float>(rotation.positions.integer(place.row));
}

// The rows of a block of queries. The heads that share a key head are interleaved, so that they share its
// tiles too, and a short window fills more of a block.
struct QueryRows {
  Sequence sequence;
  int sharing, first_head, first;

  // Later queries see more keys, so their blocks start first.
  __device__ QueryRows(const MaskView& mask, const Grid& grid, int block_rows)
      : sequence(mask.sequence(grid.sequence())),
        sharing(grid.sharing),
        first_head(grid.key_head() * sharing),
        first((grid.shares - 1 - grid.share()) * block_rows) {}

  template <class Op>
  static int64_t most(const Op& op) {
    return op.mask.most_queries * (op.q.cols / op.k.cols);
  }

  __device__ int query(int row) const { return (first + row) / sharing; }
  __device__ Place place(int row) const {
    return {sequence.first_query + min(query(row), sequence.queries - 1),
            first_head + (first + row) % sharing, query(row) < sequence.queries};
  }
};

// Calls step(steps, offset in the tile, hide) for each kStep columns of a tile that the warp's rows meet.
// `steps` is a constant: 1, or 2 if the unit takes two steps at once and the rows meet both. hide(scores, i)
// puts -∞ where the mask forbids in step i of those. Only a step on the mask's edge tests its elements.
template <class Unit, class Step>
__device__ __forceinline__ void for_each_step(const BlockMask<Unit>& mask, int first_column,
                                              const Step& step) {
  const auto coverage_at = [&](int column) { return mask.coverage({column, column + Unit::kStep}); };
  if constexpr (Unit::kStepsAtOnce == 2) {
    const Coverage halves[] = {coverage_at(first_column), coverage_at(first_column + Unit::kStep)};
    if (halves[0] != Coverage::kNone && halves[1] != Coverage::kNone) {
      return step(std::integral_constant<int, 2>(), 0, [&](typename Unit::Scores& scores, int i) {
        if (halves[i] == Coverage::kPart) mask.apply(scores, first_column + i * Unit::kStep);
      });
    }
  }
#pragma unroll 1
  for (int offset = 0; offset < Unit::kTile; offset += Unit::kStep) {
    const int column = first_column + offset;
    const Coverage coverage = coverage_at(column);
    if (coverage == Coverage::kNone) continue;
    step(std::integral_constant<int, 1>(), offset, [&](typename Unit::Scores& scores, int /*i*/) {
      if (coverage == Coverage::kPart) mask.apply(scores, column);
    });
  }
}

template <class Unit>
struct QueryBlock {
  typename Unit::Tile k[Unit::kStages], v[Unit::kStages];
  BlockMask<Unit> mask;
  Place places[Unit::kRows];  // kept for the results, so that they take no registers until then
};

// Streams the keys and values that a block's queries see, or this block's part of them if the grid's second
// axis splits them. Calls meanwhile() once the first are on their way, and then
// step(steps, k tile, v tile, offset in them, hide).
template <class Unit, class Op, class Step, class Meanwhile>
__device__ __forceinline__ void stream_keys(const Op& op, const Grid& grid, const QueryRows& rows,
                                            QueryBlock<Unit>& block, const Meanwhile& meanwhile,
                                            const Step& step) {
  const auto walk = block.mask.fill([&](int row) {
    block.places[row] = rows.place(row);
    return keys_seen_by(op.mask.rule, rows.sequence, rows.query(row));
  });
  const View k = grid.keys_of(op.k, rows.sequence), v = grid.keys_of(op.v, rows.sequence);
  const auto fetch = [&](int tile, int stage) {
    Unit::fetch(block.k[stage], k, walk.first_column(tile));
    Unit::fetch(block.v[stage], v, walk.first_column(tile));
  };
  const auto use = [&](int tile, int stage) {
    for_each_step<Unit>(block.mask, walk.first_column(tile), [&](auto steps, int offset, const auto& hide) {
      step(steps, block.k[stage], block.v[stage], offset, hide);
    });
  };
  Unit::stream(static_cast<int>(walk.tiles() * blockIdx.y / gridDim.y),
               static_cast<int>(walk.tiles() * (blockIdx.y + 1) / gridDim.y), fetch, use, meanwhile);
}

}  // namespace dlm::flash
