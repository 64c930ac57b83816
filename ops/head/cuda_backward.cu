// The head's backward pass. For each chunk, one kernel turns the products into dh in place, and cuBLAS makes
// dhidden and dweight from that. The prior's gradients need fp32, so the kernel sums them itself.
//
// In bf16 that kernel is cuda_split_backward.cuh's, on tensor cores. The one here serves the rest. Its block
// takes 256 tokens of 256 rows, in bands of 16 rows that pass through shared memory. First a thread is two
// tokens: it goes down the band, with their rows of the table and their sums for dtable and dbias in
// registers, and leaves dlogits behind. Then it takes a tile of dquery, and goes along the band. The blocks'
// partial sums are added in a fixed order by a second kernel.

#include "ops/head/cuda_chunks.cuh"
#include "ops/head/cuda_split_backward.cuh"

namespace dlm::head {
namespace {

constexpr int kThreads = 128, kBlockRows = 256, kBand = 16;
// The wider table leaves registers and shared memory for one token to a thread.
template <int kLatent>
constexpr int kOwnTokens = kLatent <= 16 ? 2 : 1;
template <int kLatent>
constexpr int kBlockTokens = kThreads* kOwnTokens<kLatent>;
// For dquery, 4 by 4 threads cover a band's rows and columns, and eight such groups share out the tokens.
constexpr int kAcross = 4, kGroups = kThreads / (kAcross * kAcross);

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
  alignas(16) float band[kBand][kBlockTokens<kLatent> + 4];
  RowTerms<kLatent> rows[kBand];
  Latent<kLatent> table[kBlockTokens<kLatent>];
  Latent<kLatent> dquery[kGroups][kBand];
};

// With zeros for the rows and tokens that do not exist.
template <int kLatent>
__device__ __forceinline__ void load_band(Shared<kLatent>& shared, const View& products) {
  constexpr int kPieces = kBlockTokens<kLatent> / 8;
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

// dquery = dlogits·table for the band's rows. A thread takes four rows and a quarter of the columns, so each
// of its loads feeds eight multiplications or more. It ends with a barrier behind its last read of the band.
template <int kLatent>
__device__ __forceinline__ void sum_along_band(Shared<kLatent>& shared, const Out& dquery) {
  constexpr int kRows = kBand / kAcross;
  using Quarter = Latent<kLatent / kAcross>;
  const int thread = static_cast<int>(threadIdx.x), quarter = thread % kAcross,
            first_row = thread / kAcross % kAcross, group = thread / (kAcross * kAcross);
  Quarter sums[kRows] = {};
#pragma unroll 2
  for (int token = 4 * group; token < kBlockTokens<kLatent>; token += 4 * kGroups) {
    Quarter entries[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      entries[i] = reinterpret_cast<const Quarter*>(&shared.table[token + i])[quarter];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float4 dlogits = *reinterpret_cast<const float4*>(&shared.band[first_row + r * kAcross][token]);
      sums[r].add(dlogits.x, entries[0]);
      sums[r].add(dlogits.y, entries[1]);
      sums[r].add(dlogits.z, entries[2]);
      sums[r].add(dlogits.w, entries[3]);
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    reinterpret_cast<Quarter*>(&shared.dquery[group][first_row + r * kAcross])[quarter] = sums[r];
  __syncthreads();

  for (int element = thread; element < dquery.rows * kLatent; element += kThreads) {
    const int row = element / kLatent, column = element % kLatent;
    float sum = 0;
#pragma unroll
    for (int part = 0; part < kGroups; ++part) sum += shared.dquery[part][row].at[column];
    if (column < dquery.cols) dquery.row<float>(row)[column] = sum;
  }
}

// A thread's neighbouring tokens in one row, which move as one vector.
template <class Element, int kCount>
struct alignas(kCount * sizeof(Element)) Neighbours {
  Element at[kCount];
};

template <int kCount>
__device__ __forceinline__ void store_dh(char* place, bool is_bf16, const Neighbours<float, kCount>& dh) {
  using Packed = std::conditional_t<kCount == 2, uint32_t, uint16_t>;
  if (is_bf16) {
    *reinterpret_cast<Packed*>(place) = static_cast<Packed>(pack_bf16(dh.at[0], dh.at[kCount - 1]));
  } else {
    *reinterpret_cast<Neighbours<float, kCount>*>(place) = dh;
  }
}

template <int kLatent, bool kCapped>
__global__ void __launch_bounds__(kThreads)
    differentiate_logits(HeadBackward op, InOut products, int first_token, PartialSums partial) {
  constexpr int kOwn = kOwnTokens<kLatent>;
  auto& shared = static_shared<Shared<kLatent>>();
  const int thread = static_cast<int>(threadIdx.x),
            block_token = static_cast<int>(blockIdx.x) * kBlockTokens<kLatent>;
  const int token = block_token + kOwn * thread;
  const Cap<kCapped> cap(op.logits.cap);
  Latent<kLatent> table[kOwn], dtable[kOwn] = {};
  TokenTerms terms[kOwn];
  float dbias[kOwn] = {};
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const bool exists = token + i < products.cols;
    shared.table[kOwn * thread + i] = table[i] =
        exists ? Latent<kLatent>::load(op.logits.table, token + i) : Latent<kLatent>{};
    terms[i] = cap.prepare(op.logits.bias, token + i, exists);
  }

  const int begin = static_cast<int>(blockIdx.y) * kBlockRows;
  const int end = min(begin + kBlockRows, static_cast<int>(products.rows));
  const int64_t row_bytes = products.stride * size_of(products.dtype);
  for (int first = begin; first < end; first += kBand) {
    const int rows = min(kBand, end - first);
    load_band(shared, products.block(first, rows, block_token, products.cols - block_token));
    if (thread < rows) shared.rows[thread] = RowTerms<kLatent>::load(op, first + thread, first_token);
    __syncthreads();

    char* place = static_cast<char*>(products.block(first, 1, token, 0).data);
#pragma unroll 2
    for (int r = 0; r < (token < products.cols ? rows : 0); ++r, place += row_bytes) {
      const RowTerms<kLatent> row = shared.rows[r];
      auto& in_band = *reinterpret_cast<Neighbours<float, kOwn>*>(&shared.band[r][kOwn * thread]);
      Neighbours<float, kOwn> values = in_band, dh;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const Logit logit = cap.logit(values.at[i], terms[i], row.query.dot(table[i], terms[i].start));
        const float x = relative_weight(logit.value, row.largest) * row.inverse_sum;
        // The two dot products round alike, so they cancel exactly where the estimate is this token's row.
        const float pull = row.dcross_entropy + (table[i].dot(row.destimate) - row.centre);
        const float dlogit = fmaf(x, pull, token + i == row.target ? -row.dcross_entropy : 0);
        dtable[i].add(dlogit, row.query);
        dtable[i].add(x, row.destimate);
        values.at[i] = dlogit;
        dh.at[i] = dlogit * logit.cap_slope;
        dbias[i] += dh.at[i];
      }
      if (kLatent > 0) in_band = values;
      store_dh(place, products.dtype == DType::kBf16, dh);
    }
    __syncthreads();
    if constexpr (kLatent > 0)
      sum_along_band(shared, partial.dquery.row_range(blockIdx.x * products.rows + first, rows));
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (token + i >= products.cols) return;
    dtable[i].store(partial.dtable, blockIdx.y * products.cols + token + i);
    if (partial.dbias) partial.dbias.row<float>(blockIdx.y)[token + i] = dbias[i];
  }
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

// Makes room for the blocks' partial sums, calls launch(them), and adds them to dquery, dtable and dbias.
template <class Launch>
void with_partial_sums(Cuda& gpu, const HeadBackward& op, const View& products, Blocks blocks,
                       double instructions_a_logit, const Launch& launch) {
  const auto parts_of = [&gpu](const Accum& total, int64_t count) {
    return total ? Tensor(gpu, count * total.rows, total.cols) : Tensor();
  };
  const auto add_up = [&gpu](const In& parts, int64_t count, const Accum& total) {
    gpu.launch(add_parts, Blocks{ceil_div(total.size(), kThreads)}, Threads{kThreads}, parts,
               static_cast<int>(count), total);
  };
  const Tensor dquery = parts_of(op.dquery, blocks.x);
  const Tensor dtable = parts_of(op.dtable, blocks.y), dbias = parts_of(op.dbias, blocks.y);
  launch(PartialSums{dquery, dtable, dbias});
  gpu.state({.kind = Work::kHead,
             .bytes = 2.0 * (products.bytes() + dquery.view().bytes() + dtable.view().bytes()),
             .instructions = instructions_a_logit * products.size()});
  add_up(dquery, blocks.x, op.dquery);
  add_up(dtable, blocks.y, op.dtable);
  add_up(dbias, blocks.y, op.dbias);
}

// Each of these two overwrites the chunk's products with dh.
template <int kLatent, bool kCapped>
void differentiate_plainly(Cuda& gpu, const Chunk& chunk, const HeadBackward& op) {
  const Blocks blocks{ceil_div(chunk.products.cols, kBlockTokens<kLatent>),
                      ceil_div(chunk.products.rows, kBlockRows)};
  with_partial_sums(gpu, op, chunk.products, blocks, 23 + 5.45 * kLatent, [&](const PartialSums& partial) {
    gpu.launch(differentiate_logits<kLatent, kCapped>, blocks, Threads{kThreads}, op, chunk.products,
               static_cast<int>(chunk.first_token), partial);
  });
}

// A block takes as many bands as leave four rounds of blocks on each multiprocessor.
template <class Block, bool kPrior, bool kCapped>
void differentiate_in_blocks(Cuda& gpu, const Chunk& chunk, const HeadBackward& op) {
  const Tensor bands(gpu, ceil_div(chunk.products.rows, Band::kRows), sizeof(Band) / sizeof(float));
  const int64_t across = ceil_div(chunk.products.cols, Block::kTokens);
  const int64_t each =
      ceil_div(bands.rows(), std::max<int64_t>(1, 4 * Block::kBlocksAtOnce * gpu.multiprocessors() / across));
  const Blocks blocks{across, ceil_div(bands.rows(), each)};
  with_partial_sums(gpu, op, chunk.products, blocks, 34, [&](const PartialSums& partial) {
    gpu.launch(split_bands, Blocks{bands.rows()}, Threads{kWarp}, op, static_cast<int>(chunk.first_token),
               bands.view());
    gpu.launch(differentiate_split<Block, kPrior, kCapped>, blocks, Threads{Block::kThreads},
               SharedBytes{sizeof(Block)}, op.logits, bands.view(), chunk.products,
               static_cast<int>(each * Band::kRows), partial);
  });
}

// Outside Hopper only one default block fits a multiprocessor, but two or three small ones do. A large block
// halves the partial sums of dquery.
template <bool kPrior, bool kCapped>
void differentiate_on_tensor_cores(Cuda& gpu, const Chunk& chunk, const HeadBackward& op) {
  using Small = SplitBlock<4, true>;
  using Large = SplitBlock<12>;
  const int count = kPrior && sizeof(Large) <= gpu.shared_limit() ? 3 : 2;
  gpu.choose(site_of("backward", op.logits), count, [&](int variant) {
    if (variant == 1) return differentiate_in_blocks<Small, kPrior, kCapped>(gpu, chunk, op);
    if constexpr (kPrior) {
      if (variant == 2) return differentiate_in_blocks<Large, kPrior, kCapped>(gpu, chunk, op);
    }
    differentiate_in_blocks<SplitBlock<6>, kPrior, kCapped>(gpu, chunk, op);
  });
}

void backward(Cuda& gpu, const HeadBackward& whole) {
  const Chunks chunks(whole.logits, whole.products, whole.logits.hidden.dtype);
  // dhidden may be bf16, so its sum over the earlier chunks is kept in fp32.
  const Tensor dhidden_sum =
      chunks.divide_tokens() ? Tensor(gpu, chunks.rows(), whole.dhidden.cols) : Tensor();
  chunks.for_each(gpu, !whole.products, [&](const Chunk& chunk) {
    const HeadBackward op = part_in(chunk, whole);
    with_variant(op.logits, [&](auto latent, auto capped) {
      constexpr int kLatent = decltype(latent)::value;
      constexpr bool kCapped = decltype(capped)::value;
      suits_tensor_cores(gpu, op.logits, chunk.products.cols)
          ? differentiate_on_tensor_cores<(kLatent > 0), kCapped>(gpu, chunk, op)
          : differentiate_plainly<kLatent, kCapped>(gpu, chunk, op);
    });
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
