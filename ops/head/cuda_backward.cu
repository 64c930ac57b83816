// The head's backward pass. For each chunk, one kernel turns the products into dh in place, and cuBLAS makes
// dhidden and dweight from that. The prior's gradients need fp32, so the kernel sums them itself.
//
// A block takes 128 tokens of 256 rows, in bands of 32 rows that pass through shared memory. First a thread
// is a token: it goes down the band, with its row of the table and its sums for dtable and dbias in
// registers, and leaves dlogits behind. Then a lane is a row, and goes along the band for dquery. The blocks'
// partial sums are added in a fixed order by a second kernel.

#include "ops/head/cuda_logits.cuh"

namespace dlm::head {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kBlockTokens = kThreads, kBlockRows = 256, kBand = kWarp;

// What a row's dlogits depend on, besides the token.
template <int kLatent>
struct RowTerms {
  Latent<kLatent> query, destimate;
  float largest, inverse_sum, dcross_entropy;
  float centre;  // estimate·destimate
  int target;    // counted from the chunk's first token

  __device__ static RowTerms load(const HeadBackward& op, int row, int first_token) {
    const auto destimate = Latent<kLatent>::load(op.destimate, row);
    return {Latent<kLatent>::load(op.logits.query, row),
            destimate,
            op.softmax.get(row, 1),
            op.softmax.get(row, 0),
            op.targets ? op.dcross_entropy.get(row) : 0,
            Latent<kLatent>::load(op.estimate, row).dot(destimate),
            op.targets ? op.targets.integer(row) - first_token : -1};
  }
};

template <int kLatent>
struct Shared {
  // Products, then dlogits. Each row starts four banks after the one before.
  alignas(16) float band[kBand][kBlockTokens + 4];
  RowTerms<kLatent> rows[kBand];
  Latent<kLatent> table[kBlockTokens];
};

// Each holds one matrix of a chunk's gradient for every block along the summed axis, one below the other.
struct PartialSums {
  Out dquery, dtable, dbias;
};

template <int kLatent>
__device__ __forceinline__ void load_band(Shared<kLatent>& shared, const View& products) {
  constexpr int kPieces = kBlockTokens / 8;
  const int column = 8 * static_cast<int>(threadIdx.x % kPieces);
#pragma unroll
  for (int i = 0; i < kBand * kPieces / kThreads; ++i) {
    const int row = static_cast<int>((i * kThreads + threadIdx.x) / kPieces);
    const Float8 h = row < products.rows ? load8(products, row, column) : Float8{};
    auto* target = reinterpret_cast<float4*>(&shared.band[row][column]);
    target[0] = make_float4(h[0], h[1], h[2], h[3]);
    target[1] = make_float4(h[4], h[5], h[6], h[7]);
  }
}

// dquery = dlogits·table for the band's rows. A lane takes a row, and a warp a quarter of the columns.
template <int kLatent>
__device__ __forceinline__ void sum_along_band(const Shared<kLatent>& shared, const Out& dquery) {
  constexpr int kColumns = kLatent / kWarps;
  using Quarter = Latent<kColumns>;
  if (lane_index() >= dquery.rows) return;
  Quarter sum{};
#pragma unroll 4
  for (int token = 0; token < kBlockTokens; token += 4) {
    const float4 four = *reinterpret_cast<const float4*>(&shared.band[lane_index()][token]);
    const float dlogits[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sum.add(dlogits[i], reinterpret_cast<const Quarter*>(&shared.table[token + i])[warp_index()]);
    }
  }
#pragma unroll
  for (int d = 0; d < kColumns; ++d) {
    const int column = warp_index() * kColumns + d;
    if (column < dquery.cols) dquery.row<float>(lane_index())[column] = sum.at[d];
  }
}

template <int kLatent>
__global__ void __launch_bounds__(kThreads)
    differentiate_logits(HeadBackward op, InOut products, int first_token, PartialSums partial) {
  auto& shared = static_shared<Shared<kLatent>>();
  const int thread = static_cast<int>(threadIdx.x), block_token = static_cast<int>(blockIdx.x) * kBlockTokens;
  const int token = block_token + thread;
  const bool exists = token < products.cols;
  const auto table = exists ? Latent<kLatent>::load(op.logits.table, token) : Latent<kLatent>{};
  const float bias = exists && op.logits.bias ? op.logits.bias.row<float>(0)[token] : 0;
  const Cap cap(op.logits.cap);
  shared.table[thread] = table;

  Latent<kLatent> dtable{};
  float dbias = 0;
  const int begin = static_cast<int>(blockIdx.y) * kBlockRows;
  const int end = min(begin + kBlockRows, static_cast<int>(products.rows));
  for (int first = begin; first < end; first += kBand) {
    const int rows = min(kBand, end - first);
    const View band = products.block(first, rows, block_token, products.cols - block_token);
    load_band(shared, band);  // with zeros for the tokens that do not exist
    if (thread < rows) shared.rows[thread] = RowTerms<kLatent>::load(op, first + thread, first_token);
    __syncthreads();

#pragma unroll 2
    for (int r = 0; r < (exists ? rows : 0); ++r) {
      const RowTerms<kLatent>& row = shared.rows[r];
      const Logit logit = cap.logit(shared.band[r][thread], bias, row.query.dot(table));
      const float x = relative_weight(logit.value, row.largest) * row.inverse_sum;
      // The two dot products round alike, so they cancel exactly where the estimate is this token's row.
      const float pull = row.dcross_entropy + (table.dot(row.destimate) - row.centre);
      const float dlogit = fmaf(x, pull, token == row.target ? -row.dcross_entropy : 0);
      const float dh = dlogit * logit.cap_slope;
      dtable.add(dlogit, row.query);
      dtable.add(x, row.destimate);
      dbias += dh;
      shared.band[r][thread] = dlogit;
      if (products.dtype == DType::kBf16) {
        products.row<uint16_t>(first + r)[token] = static_cast<uint16_t>(pack_bf16(dh, 0));
      } else {
        products.row<float>(first + r)[token] = dh;
      }
    }
    __syncthreads();

    if constexpr (kLatent > 0) {
      sum_along_band(shared, partial.dquery.row_range(blockIdx.x * products.rows + first, rows));
      __syncthreads();
    }
  }
  if (!exists) return;
  dtable.store(partial.dtable, blockIdx.y * products.cols + token);
  if (partial.dbias) partial.dbias.row<float>(blockIdx.y)[token] = dbias;
}

// A thread takes one element of the total.
__global__ void add_parts(In parts, int count, Accum total) {
  if (thread_in_grid() >= total.size()) return;
  const int64_t row = thread_in_grid() / total.cols, column = thread_in_grid() % total.cols;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < count; ++part) sum += parts.row<float>(part * total.rows + row)[column];
  total.put(row, column, sum);
}

// A gradient that an earlier chunk may already have written to.
Accum continued(Accum gradient, bool is_started) {
  gradient.add = gradient.add || is_started;
  return gradient;
}

// The op cut to one chunk.
HeadBackward part_in(const Chunk& chunk, HeadBackward op) {
  for (View* view :
       {&op.targets, &op.softmax, &op.estimate, &op.dcross_entropy, &op.destimate, &op.dhidden}) {
    *view = chunk.rows_of(*view);
  }
  op.logits = chunk.terms;
  op.dquery = continued(chunk.rows_of(op.dquery), chunk.first_token > 0);
  op.dweight = continued(chunk.tokens_of(op.dweight), chunk.first_row > 0);
  op.dtable = continued(chunk.tokens_of(op.dtable), chunk.first_row > 0);
  op.dbias = continued(op.dbias.col_range(chunk.first_token, chunk.products.cols), chunk.first_row > 0);
  return op;
}

// Overwrites the chunk's products with dh, and adds to dquery, dtable and dbias.
template <int kLatent>
void differentiate(Cuda& gpu, const Chunk& chunk, const HeadBackward& op) {
  const Blocks blocks{ceil_div(chunk.products.cols, kBlockTokens), ceil_div(chunk.products.rows, kBlockRows)};
  const auto parts_of = [&gpu](const Accum& total, int64_t count) {
    return total ? Tensor(gpu, count * total.rows, total.cols) : Tensor();
  };
  const auto add_up = [&gpu](const In& parts, int64_t count, const Accum& total) {
    gpu.launch(add_parts, Blocks{ceil_div(total.size(), kThreads)}, Threads{kThreads}, parts,
               static_cast<int>(count), total);
  };
  const Tensor dquery = parts_of(op.dquery, blocks.x);
  const Tensor dtable = parts_of(op.dtable, blocks.y), dbias = parts_of(op.dbias, blocks.y);
  gpu.launch(differentiate_logits<kLatent>, blocks, Threads{kThreads}, op, chunk.products,
             static_cast<int>(chunk.first_token), PartialSums{dquery, dtable, dbias});
  gpu.state({.kind = Work::kHead,
             .bytes = 2.0 * (chunk.products.bytes() + dquery.view().bytes() + dtable.view().bytes()),
             .instructions = 135.0 * chunk.products.size()});
  add_up(dquery, blocks.x, op.dquery);
  add_up(dtable, blocks.y, op.dtable);
  add_up(dbias, blocks.y, op.dbias);
}

void backward(Cuda& gpu, const HeadBackward& whole) {
  const View& table = whole.logits.table;
  const auto differentiate_chunk = !table             ? differentiate<0>
                                   : table.cols <= 16 ? differentiate<16>
                                                      : differentiate<kLargestLatent>;
  // dhidden may be bf16, so its sum over the earlier chunks is kept in fp32.
  Tensor dhidden_sum;
  if (whole.logits.weight.rows > kChunkTokens) {
    dhidden_sum = Tensor(gpu, std::min(whole.dhidden.rows, kChunkRows), whole.dhidden.cols);
  }
  for_each_chunk(gpu, whole.logits, [&](const Chunk& chunk) {
    const HeadBackward op = part_in(chunk, whole);
    differentiate_chunk(gpu, chunk, op);
    const View& dh = chunk.products;
    const View so_far = dhidden_sum.view().row_range(0, dh.rows);
    dispatch(gpu, Matmul{dh, true, op.logits.hidden, false, op.dweight});
    if (chunk.is_last) {
      dispatch(gpu, Matmul{.a = dh, .b = op.logits.weight, .y = op.dhidden, .addend = so_far});
    } else {
      dispatch(gpu, Matmul{.a = dh, .b = op.logits.weight, .y = continued(so_far, chunk.first_token > 0)});
    }
  });
}

const bool registered = add_kernels<backward>("cuda");

}  // namespace
}  // namespace dlm::head
