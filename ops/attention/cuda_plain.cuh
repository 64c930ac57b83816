#pragma once

// Attention's two products in fp32 arithmetic, with the interface of TensorCores. They serve any GPU, either
// type, any alignment, and any head up to kHead wide, which is padded with zeros. Both operands lie in shared
// memory, and a thread keeps a block of the result in registers, so it reuses each value that it loads.

#include "ops/attention/cuda_fragments.cuh"

namespace dlm::flash {

// The 64 KiB of sm_75 limit the warps and the tile, and leave no room for a second stage.
template <int kHeadSize, int kWarps>
struct Plain : Synchronous {
  static constexpr int kHead = kHeadSize, kSlabs = 1, kStep = kHead <= 64 ? 32 : 16;
  static constexpr int kThreads = kWarps * kWarp, kRows = kWarps * kSlab, kTile = kStep, kStages = 1;
  using Scores = Fragment<kSlabs, kStep>;
  using Sums = Fragment<kSlabs, kHead>;

  // Each row starts four banks after the one before.
  template <int kCount>
  struct Rows {
    float4 at[kCount][kHead / 4 + 1];

    __device__ void put(int row, int column, const Float8& x) {
      at[row][column / 4] = make_float4(x[0], x[1], x[2], x[3]);
      at[row][column / 4 + 1] = make_float4(x[4], x[5], x[6], x[7]);
    }
  };
  using Tile = Rows<kTile>;

  __device__ __forceinline__ static void fetch(Tile& tile, const View& source, int first) {
    constexpr int kPieces = kHead / 8;
    for (int piece = static_cast<int>(threadIdx.x); piece < kTile * kPieces; piece += kThreads) {
      const int row = piece / kPieces, column = 8 * (piece % kPieces);
      tile.put(row, column, first + row < source.rows ? load8(source, first + row, column) : Float8{});
    }
  }

  __device__ __forceinline__ static void fetch(float2& target, const float* source, bool exists) {
    target = exists ? make_float2(source[0], source[1]) : float2{};
  }

  template <class Fetch, class Use, class Meanwhile>
  __device__ __forceinline__ static void stream(int begin, int end, const Fetch& fetch, const Use& use,
                                                const Meanwhile& meanwhile) {
    meanwhile();
    for (int tile = begin; tile < end; ++tile) {
      fetch(tile, 0);
      __syncthreads();
      use(tile, 0);
      __syncthreads();
    }
  }

  class Held {
   public:
    using Storage = Rows<kRows>;
    __device__ explicit Held(Storage& storage) : rows_(storage) {}

    // The first barrier in `stream` shows the row to the rest of its quad.
    __device__ __forceinline__ void load_row(int r, const View& line) {
#pragma unroll 1
      for (int column = 8 * lane_in_quad(); column < kHead; column += 8 * kQuad) {
        rows_.put(own_row<kSlabs>(r), column, load8(line, 0, column));
      }
    }

    __device__ __forceinline__ void times_transposed(Scores& scores, const Tile& tile, int first) const {
      scores = {};
#pragma unroll 2
      for (int k = 0; k < kHead / 4; ++k) {
        scores.for_each([&](float& score, int r, int c) {
          const float4 a = rows_.at[own_row<kSlabs>(r)][k], b = tile.at[first + own_column(c)][k];
          score = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, score))));
        });
      }
    }

   private:
    Storage& rows_;
  };

  // A row of weights is spread over a quad, so each lane in turn hands its part to the others.
  __device__ __forceinline__ static void add_product(Sums& sums, const Scores& weights, const Tile& tile,
                                                     int first) {
#pragma unroll 1
    for (int owner = 0; owner < kQuad; ++owner) {
#pragma unroll
      for (int k = 0; k < Scores::kOwnColumns; ++k) {
        const float weight[] = {__shfl_sync(kAllLanes, weights(0, k), owner, kQuad),
                                __shfl_sync(kAllLanes, weights(1, k), owner, kQuad)};
        const auto* pairs = reinterpret_cast<const float2*>(tile.at[first + own_column(k, owner)]);
        sums.for_each([&](float& sum, int r, int c) {
          const float2 pair = pairs[kQuad * (c / 2) + lane_in_quad()];
          sum = fmaf(weight[r], c % 2 == 0 ? pair.x : pair.y, sum);
        });
      }
    }
  }
};

}  // namespace dlm::flash
