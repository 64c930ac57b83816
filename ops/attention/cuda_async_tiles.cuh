#pragma once

// How the two units with tensor cores move bf16 tiles into shared memory: cp.async fills the next ones while
// the products read this one.

#include "ops/attention/cuda_fragments.cuh"

namespace dlm::flash {

// A block copies whole swizzles of eight rows at once. Unless those divide a tile, its last copy overruns it.
constexpr bool threads_divide_tile(int head, int threads, int tile) {
  return threads % head == 0 && tile % (8 * threads / head) == 0;
}

template <int kHeadSize, int kThreadCount, int kStageCount, int kTileRows = 64, bool kForWgmma = false>
struct AsyncTiles {
  static constexpr int kHead = kHeadSize, kThreads = kThreadCount, kStages = kStageCount, kTile = kTileRows;
  static_assert(threads_divide_tile(kHead, kThreads, kTile));

  // Starts to copy a tile of `source`, from row `first` on. Rows past its end become zeros.
  template <class Tile>
  __device__ __forceinline__ static void fetch(Tile& tile, const View& source, int first) {
    constexpr int kPieces = kHead / 8, kRowsAtOnce = kThreads / kPieces;
    const unsigned column = 8 * (threadIdx.x % kPieces), own = threadIdx.x / kPieces;
    // In 32 bits, an address takes one instruction.
    const auto last = static_cast<unsigned>(source.rows - 1),
               row_bytes = static_cast<unsigned>(2 * source.stride);
    const char* top = static_cast<const char*>(source.data) + 2 * column;
#pragma unroll
    for (int i = 0; i < kTile; i += kRowsAtOnce) {
      const unsigned row = first + own + i;
      cp_async_16(tile.at(own, column) + i * Tile::kRowLength, top + uint64_t{min(row, last)} * row_bytes,
                  row <= last ? 16 : 0);
    }
  }

  __device__ __forceinline__ static void fetch(float2& target, const float* source, bool exists) {
    cp_async_8(&target, source, exists ? 8 : 0);
  }

  // Calls fetch(tile, stage) and later use(tile, stage). One barrier does two jobs: after it
  // every thread's part of this tile has arrived, and no warp still reads the stage that is filled next.
  // meanwhile() runs while the first tiles are on their way.
  template <class Fetch, class Use, class Meanwhile>
  __device__ __forceinline__ static void stream(int begin, int end, const Fetch& fetch, const Use& use,
                                                const Meanwhile& meanwhile) {
    constexpr int kAhead = kStages - 1;
    const auto start = [&](int tile, int stage) {
      if (tile < end) fetch(tile, stage);
      cp_async_commit();
    };
    const auto after = [](int stage) { return stage + 1 == kStages ? 0 : stage + 1; };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) start(begin + i, i);
    meanwhile();
#pragma unroll 1
    for (int tile = begin, used = 0, filled = kAhead; tile < end;
         ++tile, used = after(used), filled = after(filled)) {
      cp_async_wait<kAhead - 1>();
      if constexpr (kForWgmma) show_to_wgmma();
      __syncthreads();
      start(tile + kAhead, filled);
      use(tile, used);
    }
    cp_async_wait<0>();
  }
};

inline bool suits_tensor_cores(const Cuda& gpu, int64_t head_size, std::initializer_list<View> operands) {
  bool suits = gpu.has_fast_bf16() && (head_size == 32 || head_size == 64 || head_size == 128);
  for (const View& operand : operands) {
    suits = suits && operand.dtype == DType::kBf16 && operand.stride % 8 == 0 &&
            reinterpret_cast<uintptr_t>(operand.data) % 16 == 0;
  }
  return suits;
}

}  // namespace dlm::flash
