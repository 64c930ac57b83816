// A team takes a row, as in norm. Each thread keeps kPieces pieces of eight columns, a team's span apart, in
// registers from the first pass to the last. One piece is the default. With more, a team covers a wider row,
// or is a single warp and meets no barrier.
//
// A wide row that cannot be held so is cut into slices along the grid's y. Each slice then works out the
// others' columns too, for the means, and writes only its own.

#include "engine/cuda/column_sum.h"
#include "engine/cuda/team.cuh"
#include "ops/residual_norm/cuda_columns.cuh"
#include "ops/residual_norm/cuda_mask.cuh"

namespace dlm::residual {
namespace {

using enum ResidualForm;
using enum ResidualNormBackward::Sum;

// Without adaLN, a term is at most its bias.
template <ResidualForm kForm, class Columns>
__device__ __forceinline__ Float8 conditioned(Columns at, const Conditioned<In>& term, int32_t j) {
  Float8 values = at.fp32(term.bias);
  if (kForm == kAdaLn) values += at.compute(term.rows, j);
  return values;
}

// Calls add(piece, column) for this thread's part of the row, in order. load(columns) makes another slice's.
template <class Columns, class Piece, int kPieces, class Load, class Add>
__device__ __forceinline__ void along_row(const Team& team, int64_t width, const Piece (&own)[kPieces],
                                          const Load& load, const Add& add) {
  if constexpr (Columns::kSliced) {
    for (int64_t c = team.first_col(); c < width; c += team.span())
      add(c == team.sliced_col() ? Piece(own[0]) : load(Columns{c}), c);
  } else {
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      if (const int c = team.first_col() + p * team.span(); c < width) add(own[p], c);
    }
  }
}

// x + table[rows] + gate·dropout(branch + bias)
template <ResidualForm kForm, class Columns>
__device__ __forceinline__ Float8 summed(const ResidualNormForward& op, Columns at, int64_t row, int32_t j) {
  Float8 sum = at.fp32(op.x, row);
  const Float8 branch = at.compute(op.branch, row), bias = at.fp32(op.branch_bias);
  const Float8 gate = kForm == kAdaLn ? conditioned<kForm>(at, op.gate, j) : Float8{{1, 1, 1, 1, 1, 1, 1, 1}};
  if (kForm != kAdaLn && j >= 0) sum += at.compute(op.table, j);
  const ColumnMask mask(op.mask, row, at.col);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] = fmaf(gate[i], mask.dropped(i, branch[i] + bias[i]), sum[i]);
  return sum;
}

template <class Columns, ResidualForm kForm, int kPieces>
__global__ void __launch_bounds__(Team::kLargest) residual_norm_forward(ResidualNormForward op, Team team) {
  const int64_t row = team.index(), width = op.x.cols;
  if (row >= op.x.rows) return;
  const auto own = [&](int p) { return Columns{team.sliced_col() + p * team.span()}; };
  // The row of the conditions, or of the table.
  const int32_t j = kForm == kAdaLn ? op.which.integer(row) : op.table ? op.rows.integer(row) : -1;
  const auto load = [&](Columns at) { return summed<kForm>(op, at, row, j); };
  Float8 scale[kPieces], y[kPieces], gain[kPieces], sum[kPieces];
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
    scale[p] = kForm == kAdaLn ? conditioned<kForm>(own(p), op.scale, j) : Float8{};
    y[p] = conditioned<kForm>(own(p), op.shift, j);
    gain[p] = own(p).fp32(op.gain);
    sum[p] = load(own(p));
  }
#pragma unroll
  for (int p = 0; p < kPieces; ++p)
    kForm == kPostNorm ? own(p).put_compute(op.sum, row, sum[p]) : own(p).put_fp32(op.sum, row, sum[p]);

  const auto mean_of = [&](auto term) {
    float total = 0;
    along_row<Columns>(team, width, sum, load, [&](const Float8& values, int64_t c) {
#pragma unroll
      for (int i = 0; i < 8; ++i) total += !Columns::kSliced || c + i < width ? term(values[i]) : 0;
    });
    return team.sum(total) / width;
  };
  const bool norms = kForm != kPostNorm || op.gain;
  const float m = norms && op.centred ? mean_of([](float value) { return value; }) : 0;
  const float r =
      norms ? rsqrtf(mean_of([m](float value) { return (value - m) * (value - m); }) + op.eps) : 1;
#pragma unroll
  for (int p = 0; p < kPieces; ++p) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      y[p][i] = norms ? fmaf((sum[p][i] - m) * r * gain[p][i], 1 + scale[p][i], y[p][i]) : sum[p][i];
    own(p).put_compute(op.y, row, y[p]);
    if (kForm == kPostNorm) own(p).put_fp32(op.wide_y, row, y[p]);
  }
  if (norms && own(0).col == 0) {
    op.moments.row<float>(row)[0] = m;
    op.moments.row<float>(row)[1] = r;
  }
}

// Eight columns' way back through the norm. Past the row's end dy and g are 0, so they add to no sum.
struct NormColumns {
  Float8 dy, gain, n, scale;

  __device__ __forceinline__ float g(int i) const { return dy[i] * (1 + scale[i]) * gain[i]; }
};

template <ResidualForm kForm, class Columns>
__device__ __forceinline__ NormColumns norm_columns(const ResidualNormBackward& op, Columns at, int64_t row,
                                                    int32_t j, float m, float r) {
  NormColumns norm{at.compute(op.dy, row), at.fp32(op.gain),
                   kForm == kPostNorm ? at.compute(op.sum, row) : at.fp32(op.sum, row),
                   kForm == kAdaLn ? conditioned<kForm>(at, op.scale, j) : Float8{}};
  if (kForm == kPostNorm) norm.dy += at.fp32(op.dwide_y, row);
#pragma unroll
  for (int i = 0; i < 8; ++i) norm.n[i] = (norm.n[i] - m) * r;
  return norm;
}

// A thread's sums down its columns. Several pieces of adaLN's eight do not fit in registers. They lie in
// shared memory, lanes last so that no bank is met twice, and the block is then one warp.
template <ResidualForm kForm, int kPieces>
struct ColumnTotals {
  static constexpr bool kShared = kForm == kAdaLn && kPieces > 1;
  static constexpr int kCount = ResidualNormBackward::sums_of(kForm), kValues = kCount * kPieces * 8;
  float* first;

  __device__ __forceinline__ float& at(int sum, int piece, int i) const {
    return first[((sum * kPieces + piece) * 8 + i) * (kShared ? kWarp : 1)];
  }
  __device__ __forceinline__ void add(int sum, int piece, const Float8& values) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) at(sum, piece, i) += values[i];
  }
};

// A team takes several rows in turn, and leaves their column sums side by side in its row of `parts`.
template <class Columns, ResidualForm kForm, int kPieces>
__global__ void __launch_bounds__(Team::kLargest, 1)
    residual_norm_backward(ResidualNormBackward op, Team team, int64_t rows_per_team, Out parts) {
  const int64_t width = op.dx.cols, first = team.index() * rows_per_team,
                end = min(op.dx.rows, first + rows_per_team);
  if (first >= end) return;
  const auto own = [&](int p) { return Columns{team.sliced_col() + p * team.span()}; };
  const bool norms = kForm != kPostNorm || op.gain;
  using Totals = ColumnTotals<kForm, kPieces>;
  float registers[Totals::kValues];
  const Totals totals{Totals::kShared ? dynamic_shared<float>() + lane_index() : registers};
#pragma unroll
  for (int k = 0; k < Totals::kValues; ++k) totals.at(0, 0, k) = 0;
  for (int64_t row = first; row < end; ++row) {
    const int32_t j = kForm == kAdaLn ? op.which.integer(row) : 0;
    const float m = norms ? op.moments.row<float>(row)[0] : 0, r = norms ? op.moments.row<float>(row)[1] : 1;
    const auto load = [&](Columns at) { return norm_columns<kForm>(op, at, row, j, m, r); };
    Float8 ds[kPieces], branches[kPieces], gates[kPieces];
    NormColumns pieces[kPieces];
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      ds[p] = kForm != kPostNorm && op.dx.add ? own(p).fp32(op.dx, row) : Float8{};
      branches[p] = own(p).compute(op.branch, row);
      gates[p] = own(p).compute(op.gate.rows, j);
      pieces[p] = load(own(p));
      // Few such teams fit a multiprocessor, so memory would idle while they compute.
      if constexpr (kPieces > 1) {
        const int64_t next = min(row + 1, end - 1);
        own(p).fetch_early(op.dy, next);
        own(p).fetch_early(op.sum, next);
        own(p).fetch_early(kForm == kPostNorm ? op.dwide_y : op.dx, next);
        own(p).fetch_early(op.branch, next);
      }
    }

    float sum_g = 0, sum_gn = 0;
    along_row<Columns>(team, width, pieces, load, [&](const NormColumns& norm, int64_t /*c*/) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sum_g += norm.g(i);
        sum_gn = fmaf(norm.g(i), norm.n[i], sum_gn);
      }
    });
    const float mean_g = norms && op.centred ? team.sum(sum_g) / width : 0;
    const float mean_gn = norms ? team.sum(sum_gn) / width : 0;

#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      // A noisy row owns its condition, and writes that gradient itself. The clean rows share condition 0.
      const auto add_to_condition = [&](int sum, const Accum& rows, const Float8& values) {
        totals.add(sum, p, values);
        if constexpr (kForm == kAdaLn)
          j == 0 ? totals.add(sum + 1, p, values) : own(p).put_compute(rows, j, values);
      };
      const NormColumns& norm = pieces[p];
      Float8 &s = ds[p], &branch = branches[p], &gate = gates[p], by_scale;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        s[i] = norms ? fmaf(r, norm.g(i) - norm.n[i] * mean_gn - mean_g, s[i]) : norm.dy[i];
        totals.at(kGain, p, i) = fmaf(norm.dy[i] * norm.n[i], 1 + norm.scale[i], totals.at(kGain, p, i));
        by_scale[i] = norm.dy[i] * norm.n[i] * norm.gain[i];
      }
      own(p).put_fp32(op.dx, row, s);
      add_to_condition(kShift, op.dshift.rows, norm.dy);
      if constexpr (kForm == kAdaLn) add_to_condition(kScale, op.dscale.rows, by_scale);
      if (!op.dbranch) continue;

      const ColumnMask mask(op.mask, row, own(p).col);
#pragma unroll
      for (int i = 0; i < 8; ++i) s[i] = mask.dropped(i, s[i]);
      if constexpr (kForm == kAdaLn) {
        branch += own(p).fp32(op.branch_bias);
        gate += own(p).fp32(op.gate.bias);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          branch[i] *= s[i];
          s[i] *= gate[i];
        }
        add_to_condition(kGate, op.dgate.rows, branch);
      }
      own(p).put_compute(op.dbranch, row, s);
      totals.add(kBranchBias, p, s);
    }
  }

#pragma unroll
  for (int k = 0; k < Totals::kCount * kPieces; ++k) {
    const int sum = k / kPieces, p = k % kPieces;
    Float8 values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = totals.at(sum, p, i);
    if (sum * width < parts.cols) own(p).put_fp32(parts.col_range(sum * width, width), team.index(), values);
  }
}

template <int kPieces>
using Pieces = std::integral_constant<int, kPieces>;

// Calls launch(columns, form, pieces, team), the first three of types that suit the operands. Only bf16 has
// kernels for several pieces. The variant gives a row to a warp.
template <class Launch>
void with_kernel(Cuda& gpu, const char* name, const ResidualTerms& op, int64_t width, bool is_typed,
                 const Launch& launch) {
  constexpr int64_t kMostPieces = 3, kWarpSpan = 8 * kWarp;
  is_typed = is_typed && are_whole_vectors({op.branch, op.branch_bias, op.gain, op.gate.rows, op.gate.bias,
                                            op.scale.rows, op.scale.bias, op.shift.rows, op.shift.bias});
  const bool is_bf16 = op.compute == DType::kBf16;
  with_form(op, [&](auto form) {
    const auto in_pieces = [&](int64_t span) {
      const int64_t pieces = ceil_div(width, span);
      const Team team(ceil_div(width, pieces));
      if (pieces == 1) return launch(TypedColumns<uint16_t>(), form, Pieces<1>(), team);
      if (pieces == 2) return launch(TypedColumns<uint16_t>(), form, Pieces<2>(), team);
      launch(TypedColumns<uint16_t>(), form, Pieces<kMostPieces>(), team);
    };
    const Team whole(width);
    if (!is_typed || width > (is_bf16 && form != kAdaLn ? kMostPieces : 1) * whole.span())
      return launch(AnyColumns(), form, Pieces<1>(), whole);
    if (!is_bf16) return launch(TypedColumns<float>(), form, Pieces<1>(), whole);
    if (width <= kWarpSpan || width > kMostPieces * kWarpSpan) return in_pieces(whole.span());
    constexpr const char* kForms[] = {"pre", "adaln", "post"};
    gpu.choose(concat(name, ".", kForms[static_cast<int>(op.form)], ".", width), 2,
               [&](int variant) { in_pieces(variant == 0 ? whole.span() : kWarpSpan); });
  });
}

void forward(Cuda& gpu, const ResidualNormForward& op) {
  const bool is_typed = are_whole_vectors({op.x, op.table, op.sum, op.y, op.wide_y});
  with_kernel(
      gpu, op.kName, op, op.x.cols, is_typed, [&](auto columns, auto form, auto pieces, const Team& team) {
        gpu.launch(residual_norm_forward<decltype(columns), decltype(form)::value, decltype(pieces)::value>,
                   team.sliced_blocks(op.x.rows, ceil_div(op.x.cols, pieces)), team.threads(), op, team);
      });
}

void backward(Cuda& gpu, const ResidualNormBackward& op) {
  // About two rounds of blocks on the GPU. More teams would leave more sums to be read again.
  constexpr int64_t kPiecesAMultiprocessor = 768, kLeastRows = 4;
  const int64_t rows = op.dx.rows, width = op.dx.cols;
  const auto targets = op.column_sums();
  size_t count = targets.size();
  while (count > 0 && !targets[count - 1]) --count;

  const bool overwrites = !op.dbranch.add && !op.dgate.rows.add && !op.dscale.rows.add && !op.dshift.rows.add;
  const bool is_typed = overwrites && are_whole_vectors({op.dy, op.dwide_y, op.sum, op.dx, op.dbranch,
                                                         op.dgate.rows, op.dscale.rows, op.dshift.rows});
  with_kernel(
      gpu, op.kName, op, width, is_typed, [&](auto columns, auto form, auto pieces, const Team& team) {
        constexpr ResidualForm kForm = decltype(form)::value;
        constexpr int kPieces = decltype(pieces)::value;
        const int64_t wanted = gpu.multiprocessors() * kPiecesAMultiprocessor / (kPieces * team.span() / 8);
        const int64_t rows_per_team = std::max(kLeastRows, ceil_div(rows, wanted)),
                      teams = ceil_div(rows, rows_per_team);
        const Tensor parts = count > 0 ? Tensor(gpu, teams, count * width) : Tensor();
        const bool is_warp = kPieces > 1 && team.span() == 8 * kWarp;  // and then a block of its own
        using Totals = ColumnTotals<kForm, kPieces>;
        const SharedBytes shared{Totals::kShared ? sizeof(float) * Totals::kValues * kWarp : 0};
        gpu.launch(residual_norm_backward<decltype(columns), kForm, kPieces>,
                   is_warp ? Blocks{teams} : team.sliced_blocks(teams, ceil_div(width, kPieces)),
                   is_warp ? Threads{kWarp} : team.threads(), shared, op, team, rows_per_team, parts.view());
        if (parts) sum_columns(gpu, parts, std::span(targets).first(count));
      });
}

const bool registered = add_kernels<forward, backward>("cuda");

}  // namespace
}  // namespace dlm::residual
