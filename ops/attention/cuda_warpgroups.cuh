#pragma once

// Attention's two products in bf16, with Hopper's wgmma. Four warps multiply 64 rows together, reading the
// tiles straight from shared memory. A product runs in the background until `await`, and meanwhile the
// multiprocessor works on softmax.

#include "ops/attention/cuda_async_tiles.cuh"

namespace dlm::flash {

// A block has kGroups warpgroups, and registers are limited so that a multiprocessor holds kBlocks blocks.
// With kSteps = 2 a tile has 128 rows, and the products of its second half run during the first half's
// softmax.
template <int kHead, int kGroups, int kBlocks, int kStageCount, int kSteps = 1>
struct Warpgroups : AsyncTiles<kHead, kGroups * 4 * kWarp, kStageCount, 64 * kSteps, true> {
  static constexpr int kSlabs = 1, kStep = 64, kRows = 64 * kGroups, kWarpsTogether = 4,
                       kBlocksAtOnce = kBlocks, kStepsAtOnce = kSteps;
  using Scores = Fragment<kSlabs, kStep>;
  using Sums = Fragment<kSlabs, kHead>;

  // A panel of ptx.cuh for every 64 columns.
  template <int kHeight>
  struct alignas(1024) Panels {
    static constexpr int kRowLength = 64;
    uint16_t panels[kHead / 64][kHeight][64];

    __device__ uint16_t* at(unsigned row, unsigned column) {
      return &panels[column / 64][row][column % 64 ^ row % 8 * 8];
    }
    __device__ PanelPlace operand(int row, int column) const {
      return {panels[0][0], (column / 64 * kHeight + row) * 64 + column % 64};
    }
  };
  using Tile = Panels<64 * kSteps>;

  // Waits for all but the kPending newest products, among them those into `results`.
  template <int kPending = 0, class... Results>
  __device__ __forceinline__ static void await(Results&... results) {
    wgmma_wait<kPending>();
    (results.for_each([](float& x, int, int) { pin(x); }), ...);
  }

  // The block's rows of one operand. They lie in shared memory, which leaves registers for more warps.
  class Held {
   public:
    using Storage = Panels<64>[kGroups];
    __device__ explicit Held(Storage& storage)
        : rows_(storage[__shfl_sync(kAllLanes, warp_index() / 4, 0)]) {}

    // It arrives with the first tile. A `line` with no columns gives zeros.
    __device__ __forceinline__ void load_row(int r, const View& line) {
#pragma unroll
      for (int piece = 0; piece < kHead / 8; piece += kQuad) {
        const int column = 8 * (piece + lane_in_quad());
        cp_async_16(rows_.at(own_row<kSlabs>(r) % 64, column), line.row<uint16_t>(0) + column,
                    line.cols > 0 ? 16 : 0);
      }
    }

    __device__ __forceinline__ void times_transposed(Scores& scores, const Tile& tile, int first) const {
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kHead; k += 16)
        wgmma_transposed(scores.mma[0], rows_.operand(0, k), tile.operand(first, k), k > 0);
      wgmma_commit();
    }

   private:
    Panels<64>& rows_;
  };

  __device__ __forceinline__ static void add_product(Sums& sums, const Scores& weights, const Tile& tile,
                                                     int first) {
    uint32_t a[kStep / 16][4];
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      weights.round_into(a[k], 0, k);
#pragma unroll
      for (uint32_t& pair : a[k]) pin(pair);
    }
    sums.for_each([](float& x, int, int) { pin(x); });
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
#pragma unroll
      for (int column = 0; column < kHead; column += 64)
        wgmma_add(&sums.mma[0][column / 8], a[k], tile.operand(first + 16 * k, column));
    }
    wgmma_commit();
  }
};

}  // namespace dlm::flash
