// A team takes a row, as in norm, and each thread keeps its eight columns in registers from the first pass to
// the last. A row wider than the team's span is cut into slices along the grid's y. Each slice then works out
// the others' columns too, for the means, and writes only its own.

#include "engine/cuda/column_sum.h"
#include "engine/cuda/team.cuh"
#include "ops/dropout/cuda_mask.cuh"
#include "ops/residual_norm/cuda_columns.cuh"
#include "ops/residual_norm/residual_norm.h"

namespace dlm::residual {
namespace {

template <class Columns>
__device__ __forceinline__ Float8 conditioned(Columns at, const Conditioned<In>& term, int32_t j) {
  Float8 values = at.compute(term.rows, j);
  values += at.fp32(term.bias);
  return values;
}

// x + gate·dropout(branch + bias)
template <bool kConditioned, class Columns>
__device__ __forceinline__ Float8 summed(const ResidualNormForward& op, Columns at, int64_t row, int32_t j) {
  Float8 sum = at.fp32(op.x, row);
  const Float8 branch = at.compute(op.branch, row), bias = at.fp32(op.branch_bias);
  const Float8 gate = kConditioned ? conditioned(at, op.gate, j) : Float8{{1, 1, 1, 1, 1, 1, 1, 1}};
  const ColumnMask mask(op.mask, row, at.col);
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[i] = fmaf(gate[i], mask.dropped(i, branch[i] + bias[i]), sum[i]);
  return sum;
}

template <class Columns, bool kConditioned>
__global__ void residual_norm_forward(ResidualNormForward op, Team team) {
  const int64_t row = team.index(), width = op.x.cols;
  if (row >= op.x.rows) return;
  const Columns own{team.sliced_col()};
  const int32_t j = kConditioned ? op.which.integer(row) : 0;
  const Float8 scale = kConditioned ? conditioned(own, op.scale, j) : Float8{};
  Float8 y = kConditioned ? conditioned(own, op.shift, j) : Float8{};
  const Float8 gain = own.fp32(op.gain), sum = summed<kConditioned>(op, own, row, j);
  own.put_fp32(op.sum, row, sum);

  const auto mean_of = [&](auto term) {
    float total = 0;
    for (int64_t c = team.first_col(); c < width; c += team.span()) {
      const Float8 values =
          Columns::kSliced && c != own.col ? summed<kConditioned>(op, Columns{c}, row, j) : sum;
#pragma unroll
      for (int i = 0; i < 8; ++i) total += !Columns::kSliced || c + i < width ? term(values[i]) : 0;
    }
    return team.sum(total) / width;
  };
  const float m = op.centred ? mean_of([](float value) { return value; }) : 0;
  const float r = rsqrtf(mean_of([m](float value) { return (value - m) * (value - m); }) + op.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] = fmaf((sum[i] - m) * r * gain[i], 1 + scale[i], y[i]);
  own.put_compute(op.y, row, y);
  if (own.col == 0) {
    op.moments.row<float>(row)[0] = m;
    op.moments.row<float>(row)[1] = r;
  }
}

// Eight columns' way back through the norm. Past the row's end dy and g are 0, so they add to no sum.
template <bool kConditioned>
struct NormColumns {
  Float8 dy, gain, n, stretch;

  template <class Columns>
  __device__ __forceinline__ NormColumns(const ResidualNormBackward& op, Columns at, int64_t row, int32_t j)
      : dy(at.compute(op.dy, row)),
        gain(at.fp32(op.gain)),
        n(at.fp32(op.sum, row)),
        stretch(kConditioned ? conditioned(at, op.scale, j) : Float8{}) {
    const float m = op.moments.row<float>(row)[0], r = op.moments.row<float>(row)[1];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      n[i] = (n[i] - m) * r;
      stretch[i] += 1;
    }
  }

  __device__ __forceinline__ float g(int i) const { return dy[i] * stretch[i] * gain[i]; }
};

// A noisy row owns its condition, and writes that gradient itself. The clean rows share condition 0.
struct ConditionSums {
  Float8 all{}, clean{};

  template <class Columns>
  __device__ __forceinline__ void add(Columns at, const Accum& rows, int32_t j, const Float8& values) {
    all += values;
    if (j == 0) clean += values;
    if (j != 0) at.put_compute(rows, j, values);
  }
};

constexpr int kPlainSums = 2, kConditionedSums = 8;

// A team takes several rows in turn, and leaves their column sums side by side in its row of `parts`.
template <class Columns, bool kConditioned>
__global__ void __launch_bounds__(Team::kLargest, 1)
    residual_norm_backward(ResidualNormBackward op, Team team, int64_t rows_per_team, Out parts) {
  const int64_t width = op.sum.cols, first = team.index() * rows_per_team;
  if (first >= op.sum.rows) return;
  const Columns own{team.sliced_col()};
  Float8 dgain{}, dbias{};
  ConditionSums dgate, dscale, dshift;
  for (int64_t row = first; row < min(op.sum.rows, first + rows_per_team); ++row) {
    const int32_t j = kConditioned ? op.which.integer(row) : 0;
    Float8 s = op.dx.add ? own.fp32(op.dx, row) : Float8{};
    Float8 branch = own.compute(op.branch, row), gate = own.compute(op.gate.rows, j);
    const NormColumns<kConditioned> norm(op, own, row, j);

    float sum_g = 0, sum_gn = 0;
    for (int64_t c = team.first_col(); c < width; c += team.span()) {
      const auto other =
          Columns::kSliced && c != own.col ? NormColumns<kConditioned>(op, Columns{c}, row, j) : norm;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sum_g += other.g(i);
        sum_gn = fmaf(other.g(i), other.n[i], sum_gn);
      }
    }
    const float mean_g = op.centred ? team.sum(sum_g) / width : 0, mean_gn = team.sum(sum_gn) / width;
    const float r = op.moments.row<float>(row)[1];
    Float8 by_scale;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      s[i] = fmaf(r, norm.g(i) - norm.n[i] * mean_gn - mean_g, s[i]);
      dgain[i] = fmaf(norm.dy[i] * norm.n[i], norm.stretch[i], dgain[i]);
      by_scale[i] = norm.dy[i] * norm.n[i] * norm.gain[i];
    }
    own.put_fp32(op.dx, row, s);
    if (kConditioned) {
      dscale.add(own, op.dscale.rows, j, by_scale);
      dshift.add(own, op.dshift.rows, j, norm.dy);
    }
    if (!op.dbranch) continue;

    const ColumnMask mask(op.mask, row, own.col);
#pragma unroll
    for (int i = 0; i < 8; ++i) s[i] = mask.dropped(i, s[i]);
    if (kConditioned) {
      branch += own.fp32(op.branch_bias);
      gate += own.fp32(op.gate.bias);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        branch[i] *= s[i];
        s[i] *= gate[i];
      }
      dgate.add(own, op.dgate.rows, j, branch);
    }
    own.put_compute(op.dbranch, row, s);
    dbias += s;
  }

  const Float8 sums[kConditionedSums] = {dgain,      dbias,        dgate.all,  dgate.clean,
                                         dscale.all, dscale.clean, dshift.all, dshift.clean};
#pragma unroll
  for (int i = 0; i < (kConditioned ? kConditionedSums : kPlainSums); ++i)
    own.put_fp32(parts.col_range(i * width, width), team.index(), sums[i]);
}

// Calls launch(columns, conditioned) with values of the types that suit the operands.
template <class Launch>
void with_variant(const ResidualTerms& op, DType compute, bool is_typed, const Launch& launch) {
  const auto with_columns = [&](auto columns) {
    op.which ? launch(columns, std::true_type()) : launch(columns, std::false_type());
  };
  is_typed = is_typed && op.gain.cols <= Team(op.gain.cols).span() &&
             are_whole_vectors({op.branch, op.branch_bias, op.gain, op.gate.rows, op.gate.bias, op.scale.rows,
                                op.scale.bias, op.shift.rows, op.shift.bias});
  if (!is_typed) return with_columns(AnyColumns());
  compute == DType::kBf16 ? with_columns(TypedColumns<uint16_t>()) : with_columns(TypedColumns<float>());
}

void forward(Cuda& gpu, const ResidualNormForward& op) {
  const Team team(op.x.cols);
  with_variant(op, op.y.dtype, are_whole_vectors({op.x, op.sum, op.y}), [&](auto columns, auto conditioned) {
    gpu.launch(residual_norm_forward<decltype(columns), decltype(conditioned)::value>,
               team.sliced_blocks(op.x.rows, op.x.cols), team.threads(), op, team);
  });
}

void backward(Cuda& gpu, const ResidualNormBackward& op) {
  // About two rounds of blocks on the GPU. More teams would leave more sums to be read again.
  constexpr int64_t kThreadsAMultiprocessor = 768, kLeastRows = 4;
  const int64_t rows = op.sum.rows, width = op.sum.cols;
  const Team team(width);
  const int64_t wanted = gpu.multiprocessors() * kThreadsAMultiprocessor / (team.span() / 8);
  const int64_t rows_per_team = std::max(kLeastRows, ceil_div(rows, wanted)),
                teams = ceil_div(rows, rows_per_team);
  const size_t count = op.which ? kConditionedSums : kPlainSums;
  const Tensor parts(gpu, teams, count * width);

  const bool overwrites = !op.dbranch.add && !op.dgate.rows.add && !op.dscale.rows.add && !op.dshift.rows.add;
  const bool is_typed = overwrites && are_whole_vectors({op.dy, op.sum, op.dx, op.dbranch, op.dgate.rows,
                                                         op.dscale.rows, op.dshift.rows});
  with_variant(op, op.dy.dtype, is_typed, [&](auto columns, auto conditioned) {
    gpu.launch(residual_norm_backward<decltype(columns), decltype(conditioned)::value>,
               team.sliced_blocks(teams, width), team.threads(), op, team, rows_per_team, parts.view());
  });
  const Accum targets[kConditionedSums] = {op.dgain,       op.dbranch_bias, op.dgate.bias,  op.dgate.rows,
                                           op.dscale.bias, op.dscale.rows,  op.dshift.bias, op.dshift.rows};
  sum_columns(gpu, parts, std::span(targets, count));
}

const bool registered = add_kernels<forward, backward>("cuda");

}  // namespace
}  // namespace dlm::residual
