#pragma once

// The backward pass on tensor cores. A warp keeps 32 tokens, with their sums for dtable and dbias, and goes
// down the block's rows in bands that cp.async brings to shared memory. After each band the warps add up
// their parts of dquery.

#include <cfloat>

#include "ops/head/cuda_split.cuh"

namespace dlm::head {

// Each holds one matrix of a chunk's gradient for every block along the summed axis, one below the other.
struct PartialSums {
  Out dquery, dtable, dbias;
};

// What 32 rows' dlogits depend on, besides the token. The spare pieces hold
//   queries      the largest logit, 1 / Σ exp, dcross_entropy, and the target, counted from the chunk's first
//   token destimates   estimate·destimate
struct Band {
  static constexpr int kRows = 2 * kSlab;
  SplitRow queries[kRows], destimates[kRows];
};

struct BandAndEstimates {
  Band band;
  SplitRow estimates[Band::kRows];
};

// A warp makes one band. A row that does not exist gets probabilities of 0.
static __global__ void split_bands(HeadBackward op, int first_token, Out bands) {
  auto& [band, estimates] = static_shared<BandAndEstimates>();
  const int lane = lane_index(), row = static_cast<int>(thread_in_grid());
  const bool exists = row < op.softmax.rows, is_scored = exists && op.targets;
  band.queries[lane].fill(op.logits.query, row, exists);
  band.destimates[lane].fill(op.destimate, row, exists);
  estimates[lane].fill(op.estimate, row, exists);
  band.queries[lane].spare =
      make_float4(exists ? op.softmax.get(row, 1) : FLT_MAX, exists ? op.softmax.get(row, 0) : 0,
                  is_scored ? op.dcross_entropy.get(row) : 0,
                  __int_as_float(is_scored ? op.targets.integer(row) - first_token : -1));
  __syncwarp();
  // By the instructions that make table·destimate, so the two cancel exactly where the estimate is a token's
  // row.
  for (int first = 0; first < Band::kRows; first += kSlab) {
    Square all;
    all.add_product(Operand<>::load<true, true>(band.destimates + first),
                    Operand<>::load<false, true>(estimates + first));
    const int g = lane / kQuad;
    if (lane % kQuad != g / 2) continue;
    band.destimates[first + g].spare = make_float4(g % 2 == 0 ? all(0, 0) : all(0, 1), 0, 0, 0);
    band.destimates[first + g + 8].spare = make_float4(g % 2 == 0 ? all(1, 2) : all(1, 3), 0, 0, 0);
  }
  __syncwarp();
  copy_by_warp(bands.row<float>(blockIdx.x), band);
}

// Registers leave a multiprocessor twelve warps. In a compact block a thread's parts of dquery take the place
// of the products that it has just read, which saves a third of the shared memory and costs a second barrier.
template <int kWarps, bool kIsCompact = false>
struct SplitBlock {
  static constexpr int kThreads = kWarps * kWarp, kTokens = kWarps * kWarpTokens, kBlocksAtOnce = 12 / kWarps;
  static constexpr bool kCompact = kIsCompact;
  SplitRow table[kTokens];
  Band bands[2];
  uint4 slots[kCompact ? 2 : 4][4][kThreads];

  // Four of each for every thread. dquery's are fp32, as mma leaves them.
  __device__ uint4* products(int stage, int r) { return slots[stage][r]; }
  __device__ uint4* dquery(int stage, int part) { return slots[kCompact ? stage : 2 + stage][part]; }

  // Starts to fill a stage with the band from `first` on, and zeros for the products that do not exist.
  __device__ __forceinline__ void fetch(int stage, const In& all_bands, const In& all_products, int first,
                                        int token) {
    const auto* source = reinterpret_cast<const uint4*>(all_bands.row<float>(first / Band::kRows));
    for (unsigned i = threadIdx.x; i < sizeof(Band) / sizeof(uint4); i += kThreads)
      cp_async_16(reinterpret_cast<uint4*>(&bands[stage]) + i, source + i);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int row = first + 8 * r + lane_index() / kQuad;
      const bool exists = row < all_products.rows && token < all_products.cols;
      cp_async_16(products(stage, r) + threadIdx.x,
                  all_products.row<uint16_t>(exists ? row : 0) + (exists ? token : 0), exists ? 16 : 0);
    }
    cp_async_commit();
  }

  // Adds the warps' parts of a band's dquery, in their order.
  __device__ __forceinline__ void add_up(int stage, const Out& target, int first) {
    if (threadIdx.x >= 4 * kWarp) return;
    float sum[4] = {};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const uint4 part = dquery(stage, warp_index())[warp * kWarp + lane_index()];
      sum[0] += __uint_as_float(part.x), sum[1] += __uint_as_float(part.y);
      sum[2] += __uint_as_float(part.z), sum[3] += __uint_as_float(part.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first + warp_index() / 2 * kSlab + 8 * (i / 2) + lane_index() / kQuad;
      const int column = warp_index() % 2 * 8 + lane_index() % kQuad * 2 + i % 2;
      if (row < target.rows && column < target.cols) target.row<float>(row)[column] = sum[i];
    }
  }
};

// A left operand's first part, as the right operand with the same rows and columns.
template <int kParts>
__device__ __forceinline__ Operand<1> as_right(const Operand<kParts>& left) {
  const auto& [a, b, c, d] = left.of[0];
  return {{{transpose_8x8(a), transpose_8x8(b), transpose_8x8(c), transpose_8x8(d)}}};
}

// dquery takes dlogits to 16 bits, because a row's terms nearly cancel. dtable takes them in bf16, as dweight
// does.
template <class Block, bool kPrior, bool kCapped>
__global__ void __launch_bounds__(Block::kThreads, Block::kBlocksAtOnce)
    differentiate_split(LogitTerms<In> terms, In bands, InOut products, int block_rows, PartialSums partial) {
  auto& shared = *dynamic_shared<Block>();
  const Cap<kCapped> cap(terms.cap);
  const int thread = static_cast<int>(threadIdx.x), g = lane_index() / kQuad;
  const int block_token = static_cast<int>(blockIdx.x) * Block::kTokens;
  const int token = block_token + kWarpTokens * warp_index() + 8 * (thread % kQuad);
  const int begin = static_cast<int>(blockIdx.y) * block_rows,
            end = min(begin + block_rows, static_cast<int>(products.rows));
  const bool exists = token < products.cols;
  shared.fetch(0, bands, products, begin, token);
  if (kPrior)
    shared.table[place_of_token(thread)].fill(terms.table, block_token + thread,
                                              block_token + thread < products.cols);
  const SplitRow* table = &shared.table[kWarpTokens * warp_index()];
  const Out dquery = partial.dquery.row_range(blockIdx.x * products.rows, products.rows);
  const float start = cap.prepare({}, 0, exists).start;
  Float8 bias, dbias{};
#pragma unroll
  for (int i = 0; i < 8; ++i) bias[i] = cap.prepare(terms.bias, token + i, exists).bias;
  Square dtable[2];  // transposed

#pragma unroll 1
  for (int first = begin, stage = 0;; first += Band::kRows, stage ^= 1) {
    cp_async_wait<0>();
    __syncthreads();
    const bool has_parts = kPrior && first > begin;
    if (Block::kCompact && has_parts) {
      shared.add_up(stage ^ 1, dquery, first - Band::kRows);
      __syncthreads();
    }
    if (first + Band::kRows < end) shared.fetch(stage ^ 1, bands, products, first + Band::kRows, token);
    if (!Block::kCompact && has_parts) shared.add_up(stage ^ 1, dquery, first - Band::kRows);
    if (first >= end) break;

#pragma unroll 1
    for (int slab = 0; slab < 2; ++slab) {
      const SplitRow *queries = shared.bands[stage].queries + kSlab * slab,
                     *destimates = shared.bands[stage].destimates + kSlab * slab;
      Square x[2] = {Square::filled(start), Square::filled(start)}, dlogits[2];
      if constexpr (kPrior) {
        const auto query = Operand<>::load<true, true>(queries),
                   destimate = Operand<>::load<true, true>(destimates);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto entries = Operand<>::load<false, true>(table + 16 * half);
          x[half].add_product(query, entries);
          dlogits[half].add_product(destimate, entries);
        }
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto [largest, inverse_sum, dcross_entropy, target_bits] = float4(queries[g + 8 * r].spare);
        const float centre = destimates[g + 8 * r].spare.x;
        Float8 dh = widen8(shared.products(stage, 2 * slab + r)[thread]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          float &probability = x[i / 4](r, i % 4), &dlogit = dlogits[i / 4](r, i % 4);
          const Logit logit = cap.logit(dh[i], {bias[i]}, probability);
          probability = relative_weight(logit.value, largest) * inverse_sum;
          dlogit = probability * (kPrior ? dcross_entropy + (dlogit - centre) : dcross_entropy);
          dh[i] = logit.cap_slope;
        }
        if (const int target = __float_as_int(target_bits) - token;
            exists && static_cast<unsigned>(target) < 8) {
#pragma unroll
          for (int i = 0; i < 8; ++i) dlogits[i / 4](r, i % 4) -= i == target ? dcross_entropy : 0;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) dh[i] *= dlogits[i / 4](r, i % 4);
        dbias += dh;
        const int row = first + kSlab * slab + 8 * r + g;
        if (exists && row < end) store_vector(products.row<uint16_t>(row) + token, dh);
      }
      if constexpr (kPrior) {
        const auto query = Operand<2>::load<true, false>(queries);
        const auto destimate = Operand<>::load<true, false>(destimates);
        Square part;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const auto rounded = dlogits[half].template rounded<2>();
          part.add_product(rounded, Operand<>::load<false, false>(table + 16 * half));
          dtable[half].add_product(query, as_right(rounded));
          dtable[half].add_product(destimate, as_right(x[half].template rounded<1>()));
        }
#pragma unroll
        for (int n = 0; n < 2; ++n)
          shared.dquery(stage, 2 * slab + n)[thread] =
              make_uint4(__float_as_uint(part.mma[n][0]), __float_as_uint(part.mma[n][1]),
                         __float_as_uint(part.mma[n][2]), __float_as_uint(part.mma[n][3]));
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int distance = kQuad; distance < kWarp; distance *= 2)
      dbias[i] += __shfl_xor_sync(kAllLanes, dbias[i], distance);
    if (!exists) continue;
    if (partial.dbias && g == 0) partial.dbias.row<float>(blockIdx.y)[token + i] = dbias[i];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (g + 8 * r < partial.dtable.cols)
        partial.dtable.row<float>(blockIdx.y * products.cols + token + i)[g + 8 * r] =
            dtable[i / 4](r, i % 4);
    }
  }
}

}  // namespace dlm::head
