// cuBLAS makes query·Eᵀ for a bounded chunk, one kernel turns that into the weights of a running softmax, and
// cuBLAS adds weights·E to the mean. A block takes one row of the chunk and holds its scores in registers. In
// the last chunk it knows the row's whole mass, and divides by that too. A keyed table's
// products are so shallow that the kernel makes them itself.

#include <algorithm>
#include <cfloat>
#include <climits>

#include "engine/cuda/random.cuh"
#include "engine/cuda/team.cuh"
#include "ops/matmul/matmul.h"
#include "ops/smooth/smooth.h"

namespace dlm {
namespace {

constexpr int kThreads = 256, kPieces = 2, kPieceTokens = 8 * kThreads, kKeyedRows = 8;
constexpr int64_t kChunkRows = 4096, kChunkTokens = int64_t{kPieces} * kPieceTokens;  // 64 MiB in fp32

__global__ void halve_squares(HalfNorms op, Team team) {
  const int64_t row = team.index();
  if (row >= op.x.rows) return;
  float squares = 0;
  for (int64_t col = team.first_col(); col < op.x.cols; col += team.span()) {
    const Float8 x = load8(op.x, row, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x[i], x[i], squares);
  }
  squares = team.sum(squares);
  if (team.is_leader()) op.y.put(row, 0, squares / 2);
}

void half_norms(Cuda& gpu, const HalfNorms& op) {
  const Team team(op.x.cols);
  gpu.launch(halve_squares, team.blocks(op.x.rows), team.threads(), op, team);
}

// cuBLAS reads the table either way round.
void pack_table(Cuda&, const PackTable&) {}

struct Chunk {
  int64_t first_row;
  int first_token, tokens;
  In products;    // fp32 [rows, tokens], with a query
  Out weights;    // the same in the table's type, for the mean; they may share memory
  InOut running;  // [rows, 2]: the largest score so far, and Σ exp(score - largest)
};

// Of eight tokens from `col` of the chunk on, with -∞ past its end. Writes them to the state.
__device__ __forceinline__ Float8 make_scores(const Smooth& op, const Chunk& chunk, int col) {
  const auto& terms = op.scores;
  const int64_t n = chunk.first_row + blockIdx.x;
  const int first = chunk.first_token + col, available = chunk.tokens - col;
  const float keep = op.mix(n, kMixKeep), weight = op.mix(n, kMixWeight), spread = op.mix(n, kMixSpread);
  Float8 x{};
  if (terms.query) {
    const Float8 products = load8(chunk.products.row<float>(blockIdx.x) + col, available, 0),
                 half_norms = load8(op.table.half_norms.row<float>(first), available, 0);
    const float own = *op.query_half_norms.row<float>(n);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = weight * (products[i] - half_norms[i] - own);
  } else if (terms.token) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = first + i == terms.token.integer(n) ? weight : -weight;
  }
  if (terms.ids && spread != 0) {
    const Float8 epsilon = draw_normals(op.stream(n), terms.ids, n, first);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(spread, epsilon[i], x[i]);
  }
  if (terms.state) {
    float* state = terms.state.row<float>(op.slot(n)) + first;
    const Float8 before = keep != 0 ? load8(state, available, 0) : Float8{};
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = fmaf(keep, before[i], x[i]);
    store8(state, available, x);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = i < available ? x[i] : -INFINITY;
  return x;
}

__device__ __forceinline__ int first_col(int piece) {
  return piece * kPieceTokens + 8 * static_cast<int>(threadIdx.x);
}

// The block's first column with that score. Of negated columns, it is the largest.
__device__ __forceinline__ int find_score(const Float8 (&scores)[kPieces], float wanted) {
  int negated = -INT_MAX;
#pragma unroll
  for (int k = 0; k < 8 * kPieces; ++k) {
    if (scores[k / 8][k % 8] == wanted) negated = max(negated, -(first_col(k / 8) + k % 8));
  }
  return -block_max(negated);
}

// The block's scores `x` of a row of the chunk join its running softmax, and leave as weights.
__device__ __forceinline__ void weigh(const Smooth& op, const Chunk& chunk, int64_t row,
                                      Float8 (&x)[kPieces]) {
  const int64_t n = chunk.first_row + row;
  const bool is_first = chunk.first_token == 0,
             is_last = chunk.first_token + chunk.tokens == op.table.values.rows;
  float* running = chunk.running.row<float>(row);
  const float largest_before = is_first ? -FLT_MAX : running[0], mass_before = is_first ? 0 : running[1];

  float largest = largest_before;
#pragma unroll
  for (int k = 0; k < 8 * kPieces; ++k) largest = fmaxf(largest, x[k / 8][k % 8]);
  largest = block_max(largest);
  if (op.token && (is_first || largest > largest_before)) {
    const int col = largest > largest_before ? find_score(x, largest) : 0;
    if (threadIdx.x == 0) op.token.integer(n) = chunk.first_token + col;
  }
  if (threadIdx.x == 0) running[0] = largest;

  float added = 0;
#pragma unroll
  for (int k = 0; k < 8 * kPieces; ++k) {
    x[k / 8][k % 8] = __expf(x[k / 8][k % 8] - largest);
    added += x[k / 8][k % 8];
  }
  const float shrink = __expf(largest_before - largest), mass = fmaf(shrink, mass_before, block_sum(added));
  const float share = is_last ? 1 / mass : 1;
  if (threadIdx.x == 0) running[1] = mass;
  if (threadIdx.x == 0 && is_last && op.confidence) op.confidence.put(n, 0, share);
  if (!op.mean) return;

#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[piece][i] *= share;
    if (first_col(piece) < chunk.tokens) store8(chunk.weights, row, first_col(piece), x[piece]);
  }
  if (is_first || shrink * share == 1) return;
  for (int64_t c = threadIdx.x; c < op.mean.cols; c += blockDim.x) op.mean.row<float>(n)[c] *= shrink * share;
}

__global__ void __launch_bounds__(kThreads, 4) weigh_chunk(Smooth op, Chunk chunk) {
  Float8 x[kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[piece][i] = -INFINITY;
    if (first_col(piece) < chunk.tokens) x[piece] = make_scores(op, chunk, first_col(piece));
  }
  weigh(op, chunk, blockIdx.x, x);
}

// Zeros fill the last chunk.
__global__ void transpose_keys(In keys, Out columns) {
  const int64_t token = thread_in_grid();
  columns.put(blockIdx.y, token, token < keys.rows ? keys.get(token, blockIdx.y) : 0);
}

struct alignas(16) Queries {
  float of[kWidestKey][kKeyedRows];
};

// A block takes several rows, which share each load of the keys [D, V].
__global__ void __launch_bounds__(kThreads) weigh_keyed(Smooth op, Chunk chunk, In keys) {
  const int64_t first = int64_t{blockIdx.x} * kKeyedRows, rows = chunk.running.rows - first;
  auto& queries = static_shared<Queries>();
  for (int k = threadIdx.x; k < keys.rows * kKeyedRows; k += blockDim.x) {
    const int d = k / kKeyedRows, r = k % kKeyedRows;
    queries.of[d][r] = r < rows ? op.scores.query.get(chunk.first_row + first + r, d) : 0;
  }
  __syncthreads();
  Float8 x[kKeyedRows][kPieces];
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    const int col = first_col(piece);
    const Float8 offsets =
        load8(op.table.half_norms.row<float>(chunk.first_token + col), chunk.tokens - col, INFINITY);
#pragma unroll
    for (int k = 0; k < 8 * kKeyedRows; ++k) x[k / 8][piece][k % 8] = -offsets[k % 8];
  }
  for (int d = 0; d < keys.rows; ++d) {
    const Float8 query = load_vector(queries.of[d]);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const Float8 key = load_vector(keys.row<float>(d) + chunk.first_token + first_col(piece));
#pragma unroll
      for (int k = 0; k < 8 * kKeyedRows; ++k)
        x[k / 8][piece][k % 8] = fmaf(query[k / 8], key[k % 8], x[k / 8][piece][k % 8]);
    }
  }
#pragma unroll
  for (int r = 0; r < kKeyedRows; ++r) {
    if (r < rows) weigh(op, chunk, first + r, x[r]);
  }
}

void forward(Cuda& gpu, const Smooth& op) {
  const In &table = op.table.values, &query = op.scores.query, &keys = op.table.keys;
  // Without products, the same scratch holds three times the rows.
  const int64_t most_rows = std::min(op.rows(), (keys ? 3 : 1) * kChunkRows),
                stride = round_up(std::min(table.rows, kChunkTokens), 8);
  const Tensor running(gpu, most_rows, 2),
      products = query && !keys ? Tensor(gpu, most_rows, stride) : Tensor();
  const bool in_place = products && table.dtype == DType::kF32;
  const Tensor weights = !op.mean   ? Tensor()
                         : in_place ? products
                                    : Tensor(gpu, most_rows, stride, table.dtype);
  const int threads = static_cast<int>(std::min<int64_t>(kThreads, round_up(stride / 8, kWarp)));
  const Tensor columns = keys ? Tensor(gpu, keys.cols, round_up(keys.rows, kChunkTokens)) : Tensor();
  if (keys)
    gpu.launch(transpose_keys, Blocks{columns.cols() / kThreads, keys.cols}, Threads{kThreads}, keys,
               columns.view());

  for (int64_t row = 0; row < op.rows(); row += most_rows) {
    for (int64_t token = 0; token < table.rows; token += kChunkTokens) {
      const int64_t rows = std::min(most_rows, op.rows() - row),
                    tokens = std::min(kChunkTokens, table.rows - token);
      const Chunk chunk{row,
                        static_cast<int>(token),
                        static_cast<int>(tokens),
                        products.view().block(0, rows, 0, tokens),
                        weights.view().block(0, rows, 0, tokens),
                        running.row_range(0, rows)};
      const In values = table.row_range(token, tokens);
      if (keys) {
        gpu.launch(weigh_keyed, Blocks{ceil_div(rows, kKeyedRows)}, Threads{threads}, op, chunk,
                   columns.view());
      } else {
        if (query) dispatch(gpu, Matmul{query.row_range(row, rows), false, values, true, chunk.products});
        gpu.launch(weigh_chunk, Blocks{rows}, Threads{threads}, op, chunk);
      }
      const int64_t kept = op.scores.state ? 2 * rows * tokens * size_of(DType::kF32) : 0;
      // Counted along the usual path of the machine code. The noise is Philox, and exact logf and sincospif.
      const double instructions_a_score = keys ? 30 + 1.2 * keys.cols : 46 + (op.scores.ids ? 55 : 0);
      gpu.state({.bytes = 1.0 * (chunk.products.bytes() + chunk.weights.bytes() + kept),
                 .instructions = instructions_a_score * rows * tokens});
      Accum mean = op.mean.row_range(row, rows);
      mean.add = token > 0;
      if (mean) dispatch(gpu, Matmul{chunk.weights, false, values, false, mean});
    }
  }
}

const bool registered = add_kernels<half_norms, pack_table, forward>("cuda");

}  // namespace
}  // namespace dlm
