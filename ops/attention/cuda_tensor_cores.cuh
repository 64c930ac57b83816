#pragma once

// Attention's two products in bf16, on the tensor cores of sm_80 and later. A warp holds its own rows in
// registers, as mma's A operand, and ldmatrix reads the other operand from shared memory.

#include "ops/attention/cuda_async_tiles.cuh"

namespace dlm::flash {

// With two slabs a warp, each ldmatrix feeds four mma instead of two. A warp takes a tile kStepColumns at a
// time. Registers limit both.
template <int kHead, int kSlabCount, int kStepColumns>
struct TensorCores : AsyncTiles<kHead, 4 * kWarp, 2>, Synchronous {
  static constexpr int kSlabs = kSlabCount, kStep = kStepColumns, kRows = 4 * kSlabs * kSlab;
  using Scores = Fragment<kSlabs, kStep>;
  using Sums = Fragment<kSlabs, kHead>;

  // A row is an odd number of 16-byte pieces, so the eight rows of an ldmatrix lie in different banks.
  struct alignas(16) Tile {
    static constexpr int kRowLength = kHead + 8;
    uint16_t rows[TensorCores::kTile][kRowLength];

    __device__ uint16_t* at(int row, int column) { return &rows[row][column]; }
  };

  // The warp's rows of one operand.
  class Held {
   public:
    struct Storage {};
    __device__ explicit Held(Storage& /*unused*/) {}

    // Nothing waits for these loads until the first product. A `line` with no columns gives zeros.
    __device__ __forceinline__ void load_row(int r, const View& line) {
      const uint32_t* pairs = line.row<uint32_t>(0) + lane_in_quad();
#pragma unroll
      for (int j = 0; j < kHead / 8; ++j)
        a_[r / 2][j / 2][r % 2 + 2 * (j % 2)] = line.cols > 0 ? pairs[kQuad * j] : 0;
    }

    // scores = held·(kStep rows of the tile, from `first`)ᵀ
    __device__ __forceinline__ void times_transposed(Scores& scores, const Tile& tile, int first) const {
      const int lane = lane_index(), row = first + lane % 8 + 8 * (lane / 16), column = 8 * (lane / 8 % 2);
      scores = {};
#pragma unroll
      for (int k = 0; k < kHead / 16; ++k) {
#pragma unroll
        for (int n = 0; n < kStep / 16; ++n) {
          uint32_t b[4];
          ldmatrix_x4(b, &tile.rows[row + 16 * n][column + 16 * k]);
#pragma unroll
          for (int slab = 0; slab < kSlabs; ++slab) {
            mma_bf16(scores.mma[slab][2 * n], a_[slab][k], b[0], b[1]);
            mma_bf16(scores.mma[slab][2 * n + 1], a_[slab][k], b[2], b[3]);
          }
        }
      }
    }

   private:
    uint32_t a_[kSlabs][kHead / 16][4];
  };

  // sums += weights·(kStep rows of the tile, from `first`), with the weights rounded to bf16.
  __device__ __forceinline__ static void add_product(Sums& sums, const Scores& weights, const Tile& tile,
                                                     int first) {
    const int row = first + lane_index() % 16, column = 8 * (lane_index() / 16);
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
      uint32_t a[kSlabs][4];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) weights.round_into(a[slab], slab, k);
#pragma unroll
      for (int n = 0; n < kHead / 16; ++n) {
        uint32_t b[4];
        ldmatrix_x4_trans(b, &tile.rows[row + 16 * k][column + 16 * n]);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          mma_bf16(sums.mma[slab][2 * n], a[slab], b[0], b[1]);
          mma_bf16(sums.mma[slab][2 * n + 1], a[slab], b[2], b[3]);
        }
      }
    }
  }
};

}  // namespace dlm::flash
