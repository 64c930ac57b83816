#include <cmath>

#include "ops/residual_norm/cpu_mask.h"
#include "ops/residual_norm/residual_norm.h"

// A row takes several short loops, and comes from memory only in the first that reads it.
namespace dlm::DLM_SIMD {
namespace {

using enum ResidualForm;
using enum ResidualNormBackward::Sum;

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
DLM_INLINE void add_branch(const ResidualNormForward& op, int64_t n, int32_t j, const Out& target) {
  const int32_t entry = op.table ? op.rows.integer(n) : -1;
  const Row branch(op.branch, n), bias(op.branch_bias, 0), table(entry < 0 ? View{} : op.table, entry);
  const ConditionedRow gate(op.gate, j);
  const float* x = op.x.row<float>(n);
  float* sum = target.row<float>(n);
  const Row next[] = {row_after(op.x, n), row_after(op.branch, n), row_after(target, n)};
  for_masked_lanes(op.mask, n, op.x.cols, next, [&](int64_t c, int count, const auto& dropped) {
    const Floats b = dropped(branch.load_or(0, c, count) + bias.load_or(0, c, count)),
                 before = load(x + c, count);
    store_lanes(
        sum + c, count,
        kConditioned ? fma(gate.at(c, count), b, before) : before + (table ? b + table.load(c, count) : b));
  });
}

DLM_INLINE void find_moments(const ResidualNormForward& op, int64_t n, const float* x) {
  const int64_t cols = op.x.cols;
  const float share = 1.f / cols;
  const auto add = [&](int64_t c, int count, Floats total) { return total + load(x + c, count); };
  const float mean = op.centred ? sum_lanes(cols, add) * share : 0;
  const float squares = sum_lanes(cols, [&](int64_t c, int count, Floats total) {
    const Floats centred = first_lanes(load(x + c, count) - mean, count);
    return fma(centred, centred, total);
  });
  op.moments.row<float>(n)[0] = mean;
  op.moments.row<float>(n)[1] = 1 / std::sqrt(squares * share + op.eps);
}

// With post-norm the sum was made where y will be, and is normalised in place.
template <ResidualForm kForm>
DLM_INLINE void write_y(const ResidualNormForward& op, int64_t n, int32_t j, float* x) {
  const Row y(op.y, n), next_y = row_after(op.y, n), saved(op.sum, n);
  if (!op.gain)
    return for_lanes(op.y.cols, [&](int64_t c, int count) { y.store(c, count, load(x + c, count)); });
  const float *gain = op.gain.row<float>(0), *bias = op.shift.bias.row<float>(0);
  const float mean = op.moments.row<float>(n)[0], r = op.moments.row<float>(n)[1];
  const ConditionedRow scale(op.scale, j), shift(op.shift, j);
  for_lanes(op.x.cols, [&](int64_t c, int count) {
    const Floats sum = load(x + c, count), normed = (sum - mean) * r * load(gain + c, count);
    const Floats shifted = kForm == kAdaLn   ? fma(normed, 1 + scale.at(c, count), shift.at(c, count))
                           : bias != nullptr ? normed + load(bias + c, count)
                                             : normed;
    next_y.prefetch(c);
    y.store(c, count, shifted);
    if (kForm != kPostNorm) return;
    saved.store(c, count, sum);
    store_lanes(x + c, count, shifted);
  });
}

// A few rows take each stage together, so that one row's sums and square root are not waited for.
template <ResidualForm kForm>
void forward_rows(Cpu& cpu, const ResidualNormForward& op) {
  constexpr int64_t kTogether = 4;
  const Out& stream = kForm == kPostNorm ? op.wide_y : op.sum;
  const View& sums = stream ? stream : op.x;
  const auto j = [&](int64_t n) { return kForm == kAdaLn ? op.which.integer(n) : 0; };
  cpu.for_rows(ceil_div(op.x.rows, kTogether), 2 * kTogether * op.x.cols, [&](int64_t group) {
    const int64_t first = group * kTogether, end = std::min(op.x.rows, first + kTogether);
    for (int64_t n = first; stream && n < end; ++n) add_branch<kForm == kAdaLn>(op, n, j(n), stream);
    for (int64_t n = first; op.gain && n < end; ++n) find_moments(op, n, sums.row<float>(n));
    for (int64_t n = first; n < end; ++n) write_y<kForm>(op, n, j(n), sums.row<float>(n));
  });
}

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
template <ResidualForm kForm>
DLM_INLINE void through_norm(const ResidualNormBackward& op, int64_t n, int32_t j, float* sums,
                             int64_t width) {
  const int64_t cols = op.dx.cols;
  const Row x(op.sum, n), rounded(op.dy, n), dx(op.dx, n);
  const auto dy = [&](int64_t c, int count) {
    if (kForm != kPostNorm) return rounded.load(c, count);
    return load(op.dwide_y.row<float>(n) + c, count) + rounded.load_or(0, c, count);
  };
  if (!op.gain) return for_lanes(cols, [&](int64_t c, int count) { dx.store(c, count, dy(c, count)); });
  const float *gain = op.gain.row<float>(0), mean = op.moments.row<float>(n)[0],
              r = op.moments.row<float>(n)[1];
  const Row next_x = row_after(op.sum, n), next_dy = row_after(kForm == kPostNorm ? op.dwide_y : op.dy, n);
  const ConditionedRow scale(op.scale, j);
  const auto normed = [&](int64_t c, int count) {
    return ((kForm == kPostNorm ? x.load(c, count) : load(op.sum.row<float>(n) + c, count)) - mean) * r;
  };
  const auto stretched = [&](int64_t c, int count) {
    return kForm == kAdaLn ? dy(c, count) * (1 + scale.at(c, count)) : dy(c, count);
  };
  const bool has_bias = kForm != kAdaLn && op.dshift.bias;
  Floats total_g{}, total_gn{};
  for_lanes(cols, [&](int64_t c, int count) {
    const Floats unit = normed(c, count), d = stretched(c, count), g = d * load(gain + c, count);
    total_g += g;
    total_gn = fma(g, unit, total_gn);
    add_lanes(sums + kGain * width + c, d * unit);
    if (has_bias) add_lanes(sums + kShift * width + c, d);
    next_x.prefetch(c);
  });
  if constexpr (kForm == kAdaLn) {
    const ConditionGradient dscale(op.dscale, j, sums + kScale * width, width),
        dshift(op.dshift, j, sums + kShift * width, width);
    for_lanes(cols, [&](int64_t c, int count) {
      dscale.add(c, count, dy(c, count) * normed(c, count) * load(gain + c, count));
      dshift.add(c, count, dy(c, count));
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

template <ResidualForm kForm>
void backward_rows(Cpu& cpu, const ResidualNormBackward& op) {
  const int64_t width = round_up(op.dx.cols, kLanes);
  const ColumnSums columns(cpu, op.dx.rows, op.sums_of(kForm) * width, [&](int64_t n, float* sums) {
    const int32_t j = kForm == kAdaLn ? op.which.integer(n) : 0;
    through_norm<kForm>(op, n, j, sums, width);
    if (op.dbranch) through_branch<kForm == kAdaLn>(op, n, j, sums, width);
  });
  const auto targets = op.column_sums();
  for (int i = 0; i < kSums; ++i) columns.store_into(targets[i], i * width);
}

void forward(Cpu& cpu, const ResidualNormForward& op) {
  with_form(op, [&](auto form) { forward_rows<form>(cpu, op); });
}

void backward(Cpu& cpu, const ResidualNormBackward& op) {
  with_form(op, [&](auto form) { backward_rows<form>(cpu, op); });
}

const bool registered = add_kernels<forward, backward>(kKernels);

}  // namespace
}  // namespace dlm::DLM_SIMD
