// Attention's backward pass. dq sums over keys, while dk and dv sum over queries, so one kernel could make
// all three only with atomics, whose order varies. Here a block of one kernel holds queries and streams
// keys, as in the forward pass, and a block of another holds keys and streams queries. Both remake P and
// dP, which costs seven products instead of five, and every sum has one owner and one order.

#include "ops/attention/cuda_blocks.cuh"

namespace dlm::flash {
namespace {

// The two numbers that a query's whole row of P and dS depends on. They lie in a tensor of [N, 2·heads].
struct RowTerms {
  float log2_sum;
  float mean_dp;  // Σ_keys P·dP, which is Σ_d dy·y

  __device__ float probability(float score, float scale) const {
    return fast_exp2(fmaf(score, scale * kLog2E, -log2_sum));
  }
};

// A quad takes one head of one row.
__global__ void make_row_terms(RotaryAttentionBackward op, Out terms) {
  const int64_t index = thread_in_grid() / kQuad, row = index / op.log_sum.cols,
                head = index % op.log_sum.cols;
  const bool exists = row < op.y.rows;
  float dot = 0;
  for (int column = 8 * lane_in_quad(); exists && column < op.head_size; column += 8 * kQuad) {
    const Float8 dy = load8(op.dy.col_range(head * op.head_size, op.head_size), row, column);
    const Float8 y = load8(op.y.col_range(head * op.head_size, op.head_size), row, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) dot = fmaf(dy[i], y[i], dot);
  }
  dot = warp_sum<kQuad>(dot);
  if (!exists || lane_in_quad() != 0) return;
  reinterpret_cast<float2*>(terms.row<float>(row))[head] =
      make_float2(op.log_sum.row<float>(row)[head] * kLog2E, dot);
}

__device__ __forceinline__ const float* angles_at(const RotationTerms<In>& rotation, const Place& place) {
  return rotation.table.row<float>(rotation.positions.integer(place.row));
}

template <class Unit>
struct QueryShared {
  QueryBlock<Unit> block;
  typename Unit::Held::Storage q, dy;
};

template <class Unit>
__global__ void __launch_bounds__(Unit::kThreads, 1)
    query_gradient(RotaryAttentionBackward op, Grid grid, In saved_terms) {
  constexpr int kOwnRows = Unit::Sums::kOwnRows;
  auto& shared = *dynamic_shared<QueryShared<Unit>>();
  const QueryRows rows(op.mask, grid, Unit::kRows);
  if (!rows.place(0).exists) return;

  typename Unit::Held q(shared.q), dy(shared.dy);
  RowTerms terms[kOwnRows];
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = rows.place(own_row<Unit::kSlabs>(r));
    q.load_row(r, place.in(op.q, grid.head_size));
    dy.load_row(r, place.in(op.dy, grid.head_size));
    const float2 pair = *place.in(saved_terms, 2).row<float2>(0);
    terms[r] = {pair.x, pair.y};
  }

  typename Unit::Sums dq;
  stream_keys<Unit>(op, grid, rows, q, shared.block, [&](auto& k, auto& v, int offset, auto& scores) {
    typename Unit::Scores ds = dy.times_transposed(v, offset);
    ds.for_each([&](float& dp, int r, int c) {
      dp = terms[r].probability(scores(r, c), grid.scale) * (dp - terms[r].mean_dp);
    });
    Unit::add_product(dq, ds, k, offset);
  });

#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = shared.block.places[own_row<Unit::kSlabs>(r)];
    if (op.rotation.table) dq.turn_back(r, angles_at(op.rotation, place));
    dq.store_row(r, grid.scale, place.in(op.dq, grid.head_size));
  }
}

template <class Unit>
struct KeyShared {
  typename Unit::Tile q[Unit::kStages], dy[Unit::kStages];
  alignas(16) float2 terms[Unit::kStages][Unit::kTile];
  typename Unit::Held::Storage k, v;
  BlockMask<Unit> mask;
  Place places[Unit::kRows];
};

// Rows are keys here, so the products give Sᵀ and dPᵀ, already laid out as the left operands of dv and dk.
// The walk visits each tile once for every query head that shares the key head.
template <class Unit>
__global__ void __launch_bounds__(Unit::kThreads, 1)
    key_gradients(RotaryAttentionBackward op, Grid grid, In saved_terms) {
  constexpr int kOwnRows = Unit::Sums::kOwnRows;
  auto& shared = *dynamic_shared<KeyShared<Unit>>();
  const Sequence sequence = op.mask.sequence(grid.sequence());
  const int first_key = grid.share() * Unit::kRows;
  if (first_key >= sequence.keys) return;
  const auto place_of = [&](int row) {
    const int key = first_key + row;
    return Place{sequence.first_key + min(key, sequence.keys - 1), grid.key_head(), key < sequence.keys};
  };

  typename Unit::Held k(shared.k), v(shared.v);
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = place_of(own_row<Unit::kSlabs>(r));
    k.load_row(r, place.in(op.k, grid.head_size));
    v.load_row(r, place.in(op.v, grid.head_size));
  }

  const auto walk = shared.mask.fill([&](int row) {
    shared.places[row] = place_of(row);
    return queries_that_see(op.mask.rule, sequence, first_key + row);
  });
  const auto fetch = [&](int visit, int stage) {
    const int first = walk.first_column(visit / grid.sharing);
    const int head = grid.key_head() * grid.sharing + visit % grid.sharing;
    Unit::fetch(shared.q[stage], grid.queries_of(op.q, sequence, head), first);
    Unit::fetch(shared.dy[stage], grid.queries_of(op.dy, sequence, head), first);
    if (threadIdx.x < Unit::kTile) {
      const int query = first + static_cast<int>(threadIdx.x);
      const float* terms = saved_terms.row<float>(sequence.first_query + min(query, sequence.queries - 1));
      Unit::fetch(shared.terms[stage][threadIdx.x], terms + 2 * head, query < sequence.queries);
    }
  };

  typename Unit::Sums dk, dv;
  const auto use = [&](int visit, int stage) {
    const int first = walk.first_column(visit / grid.sharing);
    for_each_step<Unit>(k, shared.q[stage], shared.mask, first, [&](int offset, auto& p) {
      typename Unit::Scores ds = v.times_transposed(shared.dy[stage], offset);
      ds.for_each([&](float& dp, int r, int c) {
        const float2 pair = shared.terms[stage][offset + own_column(c)];
        const RowTerms terms{pair.x, pair.y};
        p(r, c) = terms.probability(p(r, c), grid.scale);
        dp = p(r, c) * (dp - terms.mean_dp);
      });
      Unit::add_product(dv, p, shared.dy[stage], offset);
      Unit::add_product(dk, ds, shared.q[stage], offset);
    });
  };
  Unit::stream(0, walk.tiles() * grid.sharing, fetch, use);

#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = shared.places[own_row<Unit::kSlabs>(r)];
    if (op.rotation.table) dk.turn_back(r, angles_at(op.rotation, place));
    dk.store_row(r, grid.scale, place.in(op.dk, grid.head_size));
    dv.store_row(r, 1, place.in(op.dv, grid.head_size));
  }
}

template <class QueryUnit, class KeyUnit = QueryUnit>
void launch(Cuda& gpu, const RotaryAttentionBackward& op) {
  const Tensor terms(gpu, op.log_sum.rows, 2 * op.log_sum.cols);
  constexpr int kThreads = 128;
  gpu.launch(make_row_terms, Blocks{ceil_div(op.log_sum.size() * kQuad, kThreads)}, Threads{kThreads}, op,
             terms.view());
  const Grid queries(op, QueryRows::most(op), QueryUnit::kRows), keys(op, op.mask.most_keys, KeyUnit::kRows);
  gpu.launch(query_gradient<QueryUnit>, Blocks{queries.blocks(op.mask)}, Threads{QueryUnit::kThreads},
             SharedBytes{sizeof(QueryShared<QueryUnit>)}, op, queries, terms.view());
  gpu.launch(key_gradients<KeyUnit>, Blocks{keys.blocks(op.mask)}, Threads{KeyUnit::kThreads},
             SharedBytes{sizeof(KeyShared<KeyUnit>)}, op, keys, terms.view());
  state_work(gpu, op, 7);
}

// The kernels take the rotation as optional.
void launch_for_head(Cuda& gpu, const RotaryAttentionBackward& op) {
  if (suits_tensor_cores(gpu, op.head_size, {op.q, op.k, op.v, op.dy})) {
    if (op.head_size == 32) return launch<TensorCores<32, 2, 32>>(gpu, op);
    if (op.head_size == 64) return launch<TensorCores<64, 2, 16>, TensorCores<64, 1, 64>>(gpu, op);
    return launch<TensorCores<128, 1, 32>, TensorCores<128, 1, 16>>(gpu, op);
  }
  if (op.head_size <= 32) return launch<Plain<32, 4>>(gpu, op);
  if (op.head_size <= 64) return launch<Plain<64, 4>>(gpu, op);
  launch<Plain<kLargestHead, 2>>(gpu, op);
}

void backward(Cuda& gpu, const AttentionBackward& op) { launch_for_head(gpu, {op, {}}); }

// In a padded head the two elements of a pair lie with different threads.
void rotary_backward(Cuda& gpu, const RotaryAttentionBackward& op) {
  if (op.head_size == 32 || op.head_size == 64 || op.head_size == 128) return launch_for_head(gpu, op);
  backward(gpu, op);
  rotate_both(gpu, op.dq, op.dk, op.rotation, -1);
}

const bool registered = add_kernels<backward, rotary_backward>("cuda");

}  // namespace
}  // namespace dlm::flash
