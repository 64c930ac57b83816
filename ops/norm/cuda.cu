#include "engine/cuda/column_sum.h"
#include "engine/cuda/team.cuh"
#include "ops/norm/norm.h"

namespace dlm {
namespace {

// A team takes a run, and each thread keeps its own eight columns in registers from the first pass to the
// last, so memory is read once. A run wider than the team's span is cut into slices along the grid's y. Each
// slice then reads the others' columns too, for the means, and writes only its own.

// Where a run lies in x, y and their gradients.
struct Run {
  int64_t row, first_col, width;

  __device__ Run(int64_t index, int64_t runs_in_row, int64_t run_width)
      : row(index / runs_in_row), first_col(index % runs_in_row * run_width), width(run_width) {}
  __device__ Float8 load(const View& view, int64_t col) const {
    return load8(view.col_range(first_col, width), row, col);
  }
  __device__ void store(const View& view, int64_t col, const Float8& values) const {
    store8(view.col_range(first_col, width), row, col, values);
  }
};

// scale·gain
__device__ __forceinline__ Float8 load_weights(const NormForm& form, const In& gain, int64_t col) {
  Float8 weights = gain ? load8(gain, 0, col) : Float8{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
  for (int i = 0; i < 8; ++i) weights[i] *= form.scale;
  return weights;
}

__global__ void norm_forward(RotaryNorm op, Team team, int64_t runs_in_row) {
  const int64_t index = team.index(), width = op.form.width, col = team.sliced_col();
  if (index >= op.moments.rows) return;
  const Run run(index, runs_in_row, width);
  const Float8 x = run.load(op.x, col);

  const auto mean_of = [&](auto term) {
    float sum = 0;
    for (int64_t c = team.first_col(); c < width; c += team.span()) {
      const Float8 values = c == col ? x : run.load(op.x, c);
      const int present = static_cast<int>(min(width - c, int64_t{8}));
#pragma unroll
      for (int i = 0; i < 8; ++i) sum += i < present ? term(values[i]) : 0;
    }
    return team.sum(sum) / width;
  };
  // Two passes: mean(x²) - m² would cancel when the mean is large.
  const float m = op.form.centred ? mean_of([](float value) { return value; }) : 0;
  const float r = rsqrtf(mean_of([m](float value) { return (value - m) * (value - m); }) + op.form.eps);

  Float8 y = load_weights(op.form, op.gain, col);
#pragma unroll
  for (int i = 0; i < 8; ++i) y[i] *= (x[i] - m) * r;
  if (op.rotation.table &&
      col < width) {  // the other halves of its pairs were just read, and are in the cache
    const int64_t half = width / 2, other = col < half ? col + half : col - half;
    const float* angles =
        op.rotation.table.row<float>(op.rotation.positions.integer(run.row)) + min(col, other);
    const Float8 cosines = load8(angles, 8, 0), sines = load8(angles + half, 8, 0),
                 partners = run.load(op.x, other), weights = load_weights(op.form, op.gain, other);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      y[i] = y[i] * cosines[i] + (col < half ? -r : r) * weights[i] * partners[i] * sines[i];
  }
  run.store(op.y, col, y);
  if (col == 0) {
    op.moments.row<float>(index)[0] = m;
    op.moments.row<float>(index)[1] = r;
  }
}

// Eight columns' operands in the backward pass. Past the run's end dy and g are 0, so they add to no sum.
struct BackwardColumns {
  Float8 dy, n, g;

  __device__ BackwardColumns(const NormBackward& op, const Run& run, int64_t col, float m, float r) {
    const Float8 x = run.load(op.x, col);
    dy = run.load(op.dy, col);
    const Float8 weights = load_weights(op.form, op.gain, col);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      n[i] = (x[i] - m) * r;
      g[i] = weights[i] * dy[i];
    }
  }
};

constexpr int kRunsPerTeam = 8;

// A team takes several runs in turn, and leaves their part of dgain in its row of `dgain_parts`. Without
// slices, the code that reads other columns is left out, which frees registers for more warps.
template <bool kSliced>
__global__ void norm_backward(NormBackward op, Team team, int64_t runs_in_row, Out dgain_parts) {
  const int64_t width = op.form.width, col = team.sliced_col();
  const int64_t first = team.index() * kRunsPerTeam, end = min(op.moments.rows, first + kRunsPerTeam);
  if (first >= op.moments.rows) return;
  Float8 dgain{};
  for (int64_t index = first; index < end; ++index) {
    const Run run(index, runs_in_row, width);
    const float m = op.moments.row<float>(index)[0], r = op.moments.row<float>(index)[1];
    const BackwardColumns own(op, run, col, m, r);
#pragma unroll
    for (int i = 0; i < 8; ++i) dgain[i] += op.form.scale * own.dy[i] * own.n[i];
    if (!op.dx) continue;

    float sum_g = 0, sum_gn = 0;
    for (int64_t c = team.first_col(); c < width; c += team.span()) {
      const BackwardColumns columns = !kSliced || c == col ? own : BackwardColumns(op, run, c, m, r);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sum_g += columns.g[i];
        sum_gn += columns.g[i] * columns.n[i];
      }
    }
    const float mean_g = op.form.centred ? team.sum(sum_g) / width : 0, mean_gn = team.sum(sum_gn) / width;
    Float8 dx;
#pragma unroll
    for (int i = 0; i < 8; ++i) dx[i] = r * (own.g[i] - own.n[i] * mean_gn - mean_g);
    run.store(op.dx, col, dx);
  }
  if (op.dgain) store8(dgain_parts, team.index(), col, dgain);
}

void rotary(Cuda& gpu, const RotaryNorm& op) {
  const int64_t width = op.form.width;
  if (op.rotation.table && width % 16 != 0) return norm_then_rotate(gpu, op);
  const Team team(width);
  gpu.launch(norm_forward, team.sliced_blocks(op.moments.rows, width), team.threads(), op, team,
             op.x.cols / width);
}

void forward(Cuda& gpu, const NormForward& op) { rotary(gpu, {op}); }

void backward(Cuda& gpu, const NormBackward& op) {
  const int64_t width = op.form.width, teams = ceil_div(op.moments.rows, kRunsPerTeam);
  const Team team(width);
  const Tensor dgain_parts = op.dgain ? Tensor(gpu, teams, width) : Tensor();
  const auto kernel = width > team.span() ? norm_backward<true> : norm_backward<false>;
  gpu.launch(kernel, team.sliced_blocks(teams, width), team.threads(), op, team, op.x.cols / width,
             dgain_parts.view());
  sum_columns(gpu, dgain_parts, op.dgain);
}

const bool registered = add_kernels<forward, rotary, backward>("cuda");

}  // namespace
}  // namespace dlm
