#include <cmath>

#include "ops/dropout/cpu_mask.h"
#include "ops/residual_norm/residual_norm.h"

// A row takes several short loops, and comes from memory only in the first that reads it.
namespace dlm::DLM_SIMD {
namespace {

class ConditionedRow {
 public:
  DLM_INLINE ConditionedRow(const Conditioned<In>& term, int32_t j)
      : row_(term.rows, j), bias_(term.bias.row<float>(0)) {}
  DLM_INLINE Floats at(int64_t c, int count) const { return row_.load(c, count) + load(bias_ + c, count); }

 private:
  Row row_;
  const float* bias_;
};

template <bool kConditioned>
DLM_INLINE void add_branch(const ResidualNormForward& op, int64_t n, int32_t j) {
  const Row branch(op.branch, n), bias(op.branch_bias, 0);
  const ConditionedRow gate(op.gate, j);
  const float* x = op.x.row<float>(n);
  float* sum = op.sum.row<float>(n);
  const Row next[] = {row_after(op.x, n), row_after(op.branch, n), row_after(op.sum, n)};
  for_masked_lanes(op.mask, n, op.x.cols, next, [&](int64_t c, int count, const auto& dropped) {
    const Floats b = dropped(branch.load(c, count) + bias.load_or(0, c, count)), before = load(x + c, count);
    store_lanes(sum + c, count, kConditioned ? fma(gate.at(c, count), b, before) : before + b);
  });
}

template <bool kConditioned>
void forward_rows(Cpu& cpu, const ResidualNormForward& op) {
  const int64_t cols = op.x.cols;
  const float share = 1.f / cols;
  cpu.for_rows(op.x.rows, 2 * cols, [&](int64_t n) {
    const int32_t j = kConditioned ? op.which.integer(n) : 0;
    if (op.branch) add_branch<kConditioned>(op, n, j);
    const float *x = (op.branch ? op.sum : op.x).template row<float>(n), *gain = op.gain.row<float>(0);
    const Row y(op.y, n), next_y = row_after(op.y, n);
    const auto add = [&](int64_t c, int count, Floats total) { return total + load(x + c, count); };
    const float mean = op.centred ? sum_lanes(cols, add) * share : 0;
    const float squares = sum_lanes(cols, [&](int64_t c, int count, Floats total) {
      const Floats centred = first_lanes(load(x + c, count) - mean, count);
      return fma(centred, centred, total);
    });
    const float r = 1 / std::sqrt(squares * share + op.eps);
    const ConditionedRow scale(op.scale, j), shift(op.shift, j);
    for_lanes(cols, [&](int64_t c, int count) {
      const Floats normed = (load(x + c, count) - mean) * r * load(gain + c, count);
      next_y.prefetch(c);
      y.store(c, count, kConditioned ? fma(normed, 1 + scale.at(c, count), shift.at(c, count)) : normed);
    });
    op.moments.row<float>(n)[0] = mean;
    op.moments.row<float>(n)[1] = r;
  });
}

// The column sums, side by side. A condition has two: over all rows for its bias, then over the clean ones.
enum Sum { kGain, kBranchBias, kGate, kScale = kGate + 2, kShift = kScale + 2, kSums = kShift + 2 };

class ConditionGradient {
 public:
  DLM_INLINE ConditionGradient(const Conditioned<Accum>& term, int32_t j, float* sums, int64_t width)
      : own_(j == 0 ? View{} : term.rows, j), all_(sums), clean_(sums + width) {}

  DLM_INLINE void add(int64_t c, int count, Floats values) const {
    add_lanes(all_ + c, values);
    own_ ? own_.store(c, count, values) : add_lanes(clean_ + c, values);
  }

 private:
  Row own_;
  float *all_, *clean_;
};

// dx, and the sums that belong to the norm.
template <bool kConditioned>
DLM_INLINE void through_norm(const ResidualNormBackward& op, int64_t n, int32_t j, float* sums,
                             int64_t width) {
  const int64_t cols = op.sum.cols;
  const float *x = op.sum.row<float>(n), *gain = op.gain.row<float>(0);
  const float mean = op.moments.row<float>(n)[0], r = op.moments.row<float>(n)[1];
  const Row dy(op.dy, n), dx(op.dx, n), next_x = row_after(op.sum, n), next_dy = row_after(op.dy, n);
  const ConditionedRow scale(op.scale, j);
  const auto normed = [&](int64_t c, int count) { return (load(x + c, count) - mean) * r; };
  const auto stretched = [&](int64_t c, int count) {
    return kConditioned ? dy.load(c, count) * (1 + scale.at(c, count)) : dy.load(c, count);
  };
  Floats total_g{}, total_gn{};
  for_lanes(cols, [&](int64_t c, int count) {
    const Floats unit = normed(c, count), d = stretched(c, count), g = d * load(gain + c, count);
    total_g += g;
    total_gn = fma(g, unit, total_gn);
    add_lanes(sums + kGain * width + c, d * unit);
    next_x.prefetch(c);
  });
  if constexpr (kConditioned) {
    const ConditionGradient dscale(op.dscale, j, sums + kScale * width, width),
        dshift(op.dshift, j, sums + kShift * width, width);
    for_lanes(cols, [&](int64_t c, int count) {
      dscale.add(c, count, dy.load(c, count) * normed(c, count) * load(gain + c, count));
      dshift.add(c, count, dy.load(c, count));
    });
  }
  const float mean_g = op.centred ? sum(total_g) / cols : 0, mean_gn = sum(total_gn) / cols;
  for_lanes(cols, [&](int64_t c, int count) {
    next_dy.prefetch(c);
    dx.store(c, count,
             r * (stretched(c, count) * load(gain + c, count) - mean_g - normed(c, count) * mean_gn));
  });
}

template <bool kConditioned>
DLM_INLINE void through_branch(const ResidualNormBackward& op, int64_t n, int32_t j, float* sums,
                               int64_t width) {
  const float* dx = op.dx.row<float>(n);
  const Row branch(op.branch, n), bias(op.branch_bias, 0), dbranch(op.dbranch, n);
  const ConditionedRow gate(op.gate, j);
  const ConditionGradient dgate(op.dgate, j, sums + (kConditioned ? kGate * width : 0), width);
  const Row next[] = {row_after(op.dx, n), row_after(op.dbranch, n),
                      row_after(kConditioned ? op.branch : op.dx, n)};
  for_masked_lanes(op.mask, n, op.dx.cols, next, [&](int64_t c, int count, const auto& dropped) {
    const Floats s = dropped(load(dx + c, count)), d = kConditioned ? s * gate.at(c, count) : s;
    dbranch.store(c, count, d);
    add_lanes(sums + kBranchBias * width + c, d);
    if (kConditioned) dgate.add(c, count, s * (branch.load(c, count) + bias.load_or(0, c, count)));
  });
}

template <bool kConditioned>
void backward_rows(Cpu& cpu, const ResidualNormBackward& op) {
  const int64_t width = round_up(op.sum.cols, kLanes);
  const ColumnSums columns(cpu, op.sum.rows, (kConditioned ? kSums : kGate) * width,
                           [&](int64_t n, float* sums) {
                             const int32_t j = kConditioned ? op.which.integer(n) : 0;
                             through_norm<kConditioned>(op, n, j, sums, width);
                             if (op.dbranch) through_branch<kConditioned>(op, n, j, sums, width);
                           });
  const Accum targets[kSums] = {op.dgain,       op.dbranch_bias, op.dgate.bias,  op.dgate.rows,
                                op.dscale.bias, op.dscale.rows,  op.dshift.bias, op.dshift.rows};
  for (int i = 0; i < kSums; ++i) columns.store_into(targets[i], i * width);
}

void forward(Cpu& cpu, const ResidualNormForward& op) {
  op.which ? forward_rows<true>(cpu, op) : forward_rows<false>(cpu, op);
}

void backward(Cpu& cpu, const ResidualNormBackward& op) {
  op.which ? backward_rows<true>(cpu, op) : backward_rows<false>(cpu, op);
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
