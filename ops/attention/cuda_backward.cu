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

// A quad works them out for one head of one row, and saves them for the keys' kernel.
__device__ __forceinline__ RowTerms make_row_terms(const AttentionBackward& op, const Place& place,
                                                   int head_size, const Out& saved) {
  const View dy_line = place.in(op.dy, head_size), y_line = place.in(op.y, head_size);
  const float log_sum = *place.in(op.log_sum, 1).row<float>(0);
  float dot = 0;
#pragma unroll 2
  for (int column = 8 * lane_in_quad(); column < y_line.cols; column += 8 * kQuad) {
    const Float8 dy = load8(dy_line, 0, column), y = load8(y_line, 0, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) dot = fmaf(dy[i], y[i], dot);
  }
  const RowTerms terms{log_sum * kLog2E, warp_sum<kQuad>(dot)};
  if (place.exists && lane_in_quad() == 0)
    *place.in(saved, 2).row<float2>(0) = make_float2(terms.log2_sum, terms.mean_dp);
  return terms;
}

template <class Unit>
struct QueryShared {
  QueryBlock<Unit> block;
  typename Unit::Held::Storage q, dy;
};

template <class Unit>
__global__ void __launch_bounds__(Unit::kThreads, Unit::kBlocksAtOnce)
    query_gradient(RotaryAttentionBackward op, Grid grid, Out saved_terms) {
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
  }
  const auto make_terms = [&] {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r)
      terms[r] = make_row_terms(op, rows.place(own_row<Unit::kSlabs>(r)), grid.head_size, saved_terms);
  };

  typename Unit::Sums dq;
  // Of two steps, the second's products run during the first's arithmetic, and the first's dq during the
  // second's.
  const auto step = [&](auto steps, auto& k, auto& v, int offset, const auto& hide) {
    constexpr int kSteps = decltype(steps)::value;
    typename Unit::Scores p[kSteps], ds[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      q.times_transposed(p[i], k, offset + i * Unit::kStep);
      dy.times_transposed(ds[i], v, offset + i * Unit::kStep);
    }
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      Unit::template await<kSteps>(p[i]);
      hide(p[i], i);
      p[i].for_each([&](float& score, int r, int /*c*/) { score = terms[r].probability(score, grid.scale); });
      // NOLINTNEXTLINE(misc-redundant-expression): the two differ in their template argument
      i + 1 < kSteps ? Unit::template await<2>(ds[i]) : Unit::await(ds[i]);
      ds[i].for_each([&](float& dp, int r, int c) { dp = p[i](r, c) * (dp - terms[r].mean_dp); });
      Unit::add_product(dq, ds[i], k, offset + i * Unit::kStep);
    }
    Unit::await(dq);
  };
  stream_keys<Unit>(op, grid, rows, shared.block, make_terms, step);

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
// The block walks once for every query head that shares the key head.
template <class Unit>
__global__ void __launch_bounds__(Unit::kThreads, Unit::kBlocksAtOnce)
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
  typename Unit::Sums dk, dv;
  const auto use = [&](int tile, int stage) {
    for_each_step<Unit>(shared.mask, walk.first_column(tile), [&](auto steps, int offset, const auto& hide) {
      static_assert(decltype(steps)::value == 1, "dk and dv leave no registers for a second step");
      const auto terms_of = [&](int c) {
        const float2 pair = shared.terms[stage][offset + own_column(c)];
        return RowTerms{pair.x, pair.y};
      };
      typename Unit::Scores p, ds;
      k.times_transposed(p, shared.q[stage], offset);
      v.times_transposed(ds, shared.dy[stage], offset);
      Unit::template await<1>(p);
      hide(p, 0);
      p.for_each([&](float& score, int /*r*/, int c) { score = terms_of(c).probability(score, grid.scale); });
      Unit::await(ds);
      ds.for_each([&](float& dp, int r, int c) { dp = p(r, c) * (dp - terms_of(c).mean_dp); });
      Unit::add_product(dv, p, shared.dy[stage], offset);
      Unit::add_product(dk, ds, shared.q[stage], offset);
      Unit::await(dk, dv);
    });
  };
#pragma unroll 1
  for (int member = 0; member < grid.sharing; ++member) {
    const int head = grid.key_head() * grid.sharing + member;
    const View q = grid.queries_of(op.q, sequence, head), dy = grid.queries_of(op.dy, sequence, head);
    const View terms = saved_terms.block(sequence.first_query, sequence.queries, 2 * head, 2);
    const auto fetch = [&](int tile, int stage) {
      const int first = walk.first_column(tile), query = first + static_cast<int>(threadIdx.x);
      Unit::fetch(shared.q[stage], q, first);
      Unit::fetch(shared.dy[stage], dy, first);
      if (threadIdx.x < Unit::kTile)
        Unit::fetch(shared.terms[stage][threadIdx.x], terms.row<float>(min(query, sequence.queries - 1)),
                    query < sequence.queries);
    };
    if (member > 0) __syncthreads();  // the stages are free again
    Unit::stream(0, walk.tiles(), fetch, use, [] {});
  }

#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    const Place place = shared.places[own_row<Unit::kSlabs>(r)];
    if (op.rotation.table) dk.turn_back(r, angles_at(op.rotation, place));
    dk.store_row(r, grid.scale, place.in(op.dk, grid.head_size));
    dv.store_row(r, 1, place.in(op.dv, grid.head_size));
  }
}

template <class... Units>
struct Variants {};

template <class... QueryUnits, class... KeyUnits>
void launch(Cuda& gpu, const RotaryAttentionBackward& op, Variants<QueryUnits...> /*unused*/,
            Variants<KeyUnits...> /*unused*/) {
  const Tensor terms(gpu, op.log_sum.rows, 2 * op.log_sum.cols);
  choose_unit<QueryUnits...>(gpu, site_of("dq", op), [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    const Grid grid(op, QueryRows::most(op), Unit::kRows);
    gpu.launch(query_gradient<Unit>, Blocks{grid.blocks(op.mask)}, Threads{Unit::kThreads},
               SharedBytes{sizeof(QueryShared<Unit>)}, op, grid, terms.view());
  });
  choose_unit<KeyUnits...>(gpu, site_of("dkv", op), [&](auto unit) {
    using Unit = typename decltype(unit)::type;
    const Grid grid(op, op.mask.most_keys, Unit::kRows);
    gpu.launch(key_gradients<Unit>, Blocks{grid.blocks(op.mask)}, Threads{Unit::kThreads},
               SharedBytes{sizeof(KeyShared<Unit>)}, op, grid, terms.view());
  });
  state_work(gpu, op, 7);
}

template <class QueryUnit, class KeyUnit = QueryUnit>
void launch(Cuda& gpu, const RotaryAttentionBackward& op) {
  launch(gpu, op, Variants<QueryUnit>(), Variants<KeyUnit>());
}

// For heads of 64, 128 rows halve the traffic through the L2 cache. For heads of 128, two small blocks share
// no barrier, so one can multiply while the other does its arithmetic.
using Queries64 = Variants<Warpgroups<64, 1, 4, 2>, Warpgroups<64, 2, 2, 3>, Warpgroups<64, 2, 1, 3, 2>>;
using Keys64 = Variants<Warpgroups<64, 1, 3, 3>, Warpgroups<64, 2, 1, 4>>;
using Both128 = Variants<Warpgroups<128, 2, 1, 3>, Warpgroups<128, 1, 2, 2>>;

// The kernels take the rotation as optional.
void launch_for_head(Cuda& gpu, const RotaryAttentionBackward& op) {
  if (suits_tensor_cores(gpu, op.head_size, {op.q, op.k, op.v, op.dy})) {
    if (op.head_size == 32) return launch<TensorCores<32, 2, 32>>(gpu, op);
    if (gpu.has_warpgroups())
      return op.head_size == 64 ? launch(gpu, op, Queries64(), Keys64())
                                : launch(gpu, op, Both128(), Both128());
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
