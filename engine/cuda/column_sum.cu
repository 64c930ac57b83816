#include "engine/cuda/column_sum.h"

#include <algorithm>

#include "engine/cuda/kernel.cuh"
#include "engine/tensor.h"

namespace dlm {
namespace {

constexpr int kThreadsAcross = 8, kThreadsDown = 32, kTileCols = 8 * kThreadsAcross;

// Columns are shuffled and rows padded, so that a warp meets each bank once both when its lanes write columns
// eight apart in four rows, and when they read 32 neighbours.
struct ThreadSums {
  float of[kThreadsDown][kTileCols + 8];

  __device__ float& at(int row, int col) { return of[row][col % 8 * 8 + col % 8 / 4 * 4 + col / 8]; }
};

struct Targets {
  Accum of[8];
};

// A block adds 64 columns of one strip of matrix y's rows into that strip's row of its target. Each thread
// adds every 32nd row of its eight columns, then one thread a column adds those 32 sums.
__global__ void sum_strips(In matrices, Targets targets) {
  const Accum sums = targets.of[blockIdx.y];
  if (!sums) return;
  const In x = matrices.col_range(blockIdx.y * sums.cols, sums.cols);
  auto& partial = static_shared<ThreadSums>();
  const int64_t tiles = ceil_div(x.cols, kTileCols);
  const int64_t strip = blockIdx.x / tiles, first_col = blockIdx.x % tiles * kTileCols;
  const int64_t end = min(x.rows, (strip + 1) * kColumnSumStrip);
  const int down = threadIdx.x / kThreadsAcross, across = threadIdx.x % kThreadsAcross * 8;

  Float8 sum{};
  for (int64_t row = strip * kColumnSumStrip + down; row < end; row += kThreadsDown) {
    sum += load8(x, row, first_col + across);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) partial.at(down, across + i) = sum[i];
  __syncthreads();

  const int64_t col = first_col + threadIdx.x;
  if (threadIdx.x >= kTileCols || col >= x.cols) return;
  float total = 0;
  for (int row = 0; row < kThreadsDown; ++row) total += partial.at(row, static_cast<int>(threadIdx.x));
  sums.put(strip, col, total);
}

}  // namespace

void sum_columns(Cuda& gpu, const In& x, const Accum& sums) {
  if (sums) sum_columns(gpu, x, std::span(&sums, 1));
}

void sum_columns(Cuda& gpu, const In& x, std::span<const Accum> targets) {
  const Threads threads{kThreadsAcross * kThreadsDown};
  if (const int64_t strips = ceil_div(x.rows, kColumnSumStrip); strips > 1) {
    const Tensor strip_sums(gpu, strips, x.cols);
    gpu.launch(sum_strips, Blocks{strips * ceil_div(x.cols, kTileCols)}, threads, x, Targets{{strip_sums}});
    return sum_columns(gpu, strip_sums, targets);
  }
  Targets all{};
  expect(targets.size() <= std::size(all.of), "sum_columns: too many targets");
  std::ranges::copy(targets, all.of);
  const auto count = std::ssize(targets);
  gpu.launch(sum_strips, Blocks{ceil_div(x.cols / count, kTileCols), count}, threads, x, all);
}

}  // namespace dlm
