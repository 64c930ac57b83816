#include "engine/reference.h"

#include "ops/check/cases.h"
#include "ops/copy/copy.h"
#include "ops/residual_norm/residual_norm.h"

namespace dlm {
namespace {

// One row's terms, by column.
struct RowTerms {
  const ResidualTerms& op;
  int64_t n;
  int32_t j = op.which ? op.which.integer(n) : 0;

  double conditioned(const Conditioned<In>& term, int64_t c, double absent) const {
    return at_or(0, term.rows, j, c) + at_or(absent, term.bias, 0, c);
  }
  double gate(int64_t c) const { return conditioned(op.gate, c, 1); }
  double stretch(int64_t c) const { return 1 + conditioned(op.scale, c, 0); }
  double kept(int64_t c) const {
    if (op.mask.threshold == 0) return 1;
    const uint32_t word = op.mask.stream.word(op.mask.ids.integer(n, 0), op.mask.ids.integer(n, 1), c / 2);
    return (c % 2 == 0 ? word & 0xffff : word >> 16) >= op.mask.threshold ? op.mask.scale : 0;
  }
  double branch(int64_t c) const {
    return kept(c) * (at_or(0, op.branch, n, c) + at_or(0, op.branch_bias, 0, c));
  }
};

void forward(Reference&, const ResidualNormForward& op) {
  const int64_t cols = op.x.cols;
  for (int64_t n = 0; n < op.x.rows; ++n) {
    const RowTerms row{op, n};
    const int32_t entry = op.table ? op.rows.integer(n) : -1;
    const auto sum = [&](int64_t c) {
      return at(op.x, n, c) + (entry < 0 ? 0 : at(op.table, entry, c)) + row.gate(c) * row.branch(c);
    };
    double mean = 0, variance = 0;
    for (int64_t c = 0; op.centred && c < cols; ++c) mean += sum(c) / cols;
    for (int64_t c = 0; c < cols; ++c) variance += std::pow(sum(c) - mean, 2) / cols;
    const double r = 1 / std::sqrt(variance + op.eps);
    for (int64_t c = 0; c < cols; ++c) {
      if (op.sum) at(op.sum, n, c) = sum(c);
      const double normed = op.gain ? (sum(c) - mean) * r * at(op.gain, 0, c) : sum(c);
      for (const Out& y : {op.y, op.wide_y}) {
        if (y) at(y, n, c) = normed * row.stretch(c) + row.conditioned(op.shift, c, 0);
      }
    }
    if (!op.gain) continue;
    at(op.moments, n, 0) = mean;
    at(op.moments, n, 1) = r;
  }
}

void backward(Reference&, const ResidualNormBackward& op) {
  begin_sums({op.dx, op.dbranch, op.dbranch_bias, op.dgain, op.dgate.rows, op.dgate.bias, op.dscale.rows,
              op.dscale.bias, op.dshift.rows, op.dshift.bias});
  const int64_t cols = op.dx.cols;
  for (int64_t n = 0; n < op.dx.rows; ++n) {
    const RowTerms row{op, n};
    const double m = at_or(0, op.moments, n, 0), r = at_or(1, op.moments, n, 1);
    const auto normed = [&](int64_t c) { return (at_or(0, op.sum, n, c) - m) * r; };
    const auto dy_at = [&](int64_t c) { return at_or(0, op.dy, n, c) + at_or(0, op.dwide_y, n, c); };
    const auto g = [&](int64_t c) { return dy_at(c) * at_or(1, op.gain, 0, c) * row.stretch(c); };
    double mean_g = 0, mean_gn = 0;
    for (int64_t c = 0; op.gain && c < cols; ++c) {
      mean_g += op.centred ? g(c) / cols : 0;
      mean_gn += g(c) * normed(c) / cols;
    }
    for (int64_t c = 0; c < cols; ++c) {
      const auto add_to_both = [&](const Accum& rows, int64_t index, const Accum& bias, double value) {
        add_to(rows, index, c, value);
        add_to(bias, 0, c, value);
      };
      add_to(op.dx, n, c, r * (g(c) - normed(c) * mean_gn - mean_g));
      const double s = at(op.dx, n, c), dy = dy_at(c);
      add_to_both(op.dbranch, n, op.dbranch_bias, row.kept(c) * s * row.gate(c));
      add_to_both(op.dgate.rows, row.j, op.dgate.bias, s * row.branch(c));
      add_to_both(op.dscale.rows, row.j, op.dscale.bias, dy * normed(c) * at_or(1, op.gain, 0, c));
      add_to_both(op.dshift.rows, row.j, op.dshift.bias, dy);
      add_to(op.dgain, 0, c, dy * normed(c) * row.stretch(c));
    }
  }
}

enum Part {
  kBranch = 1,
  kBias = 2,
  kDropout = 4,
  kConditions = 8,
  kCentred = 16,
  kShifted = 32,
  kTable = 64,
  kPost = 128,
  kNoGain = 256,
  kStreamOnly = 512,
  kLarge = 1024,
  kAll = kBranch | kBias | kDropout | kConditions | kCentred,
  kBert = kBranch | kBias | kDropout | kCentred | kShifted | kPost,
};

// Of every five rows, the first three have a condition of their own.
Case shaped(int64_t rows, int64_t cols, int parts) {
  const auto has = [parts](Part part) { return (parts & part) != 0; };
  const auto run = [=](Trial& t) {
    const auto vector = [&](const char* name, int64_t count) {
      return t.parameter(name, 1, count * cols, DType::kF32);
    };
    const Tensor x = t.input("x", rows, cols, DType::kF32, {-1, 3});
    Normalisation norm{has(kNoGain) ? Tensor() : vector("gain", 1),
                       has(kCentred),
                       1e-5f,
                       {},
                       {},
                       has(kPost),
                       !has(kStreamOnly)};
    if (has(kShifted)) norm.shift.bias = vector("shift_bias", 1);
    Branch branch;
    if (has(kBranch)) branch.values = t.input("branch", rows, cols, t.compute());
    if (has(kBias)) branch.bias = vector("branch_bias", 1);
    if (has(kDropout)) branch = {branch.values, branch.bias, {}, 0.3f, Trial::stream(), t.row_ids(rows)};
    if (has(kTable)) {
      branch.table = t.parameter("table", 5, cols, t.compute());
      branch.rows = RowIndex(t.device(), Trial::integers(rows, -1, 4));
    }
    Tensor which;
    if (has(kConditions)) {
      std::vector<int32_t> own(rows);
      int32_t count = 1;
      for (int64_t n = 0; n < rows; ++n) own[n] = n % 5 < 3 ? count++ : 0;
      which = upload(t.device(), own);
      const Tensor table = t.input("conditions", count, 3 * cols, t.compute()),
                   bias = vector("conditions_bias", 3);
      const auto part = [&](int64_t i) {
        return Conditioned<Tensor>{table.col_range(i * cols, cols), bias.col_range(i * cols, cols)};
      };
      norm.shift = part(0);
      norm.scale = part(1);
      if (has(kBranch)) branch.gate = part(2);
    }
    const Residual result = residual_norm(x, branch, norm, which, t.compute());
    if (has(kBranch) || has(kTable)) t.output("sum", result.sum);
    // In fp32, post-norm's two results are one tensor.
    if (!has(kStreamOnly)) t.output("y", cast(result.normed, t.compute()));
  };
  std::string shape = concat(rows, "x", cols, has(kCentred) ? "" : " rms");
  for (const auto& [part, word] : {std::pair{kBranch, " branch"},
                                   {kBias, " bias"},
                                   {kDropout, " drop"},
                                   {kConditions, " adaLN"},
                                   {kTable, " table"},
                                   {kPost, " post"},
                                   {kNoGain, " unnormed"}}) {
    if (has(part)) shape += word;
  }
  return {shape, run, has(kLarge)};
}

void lone_dropout(Trial& t) {
  t.output("y", dropout(t.input("x", 7, 301, t.compute()), 0.3f, Trial::stream(), t.row_ids(7)));
}

std::vector<Case> cases() {
  return {shaped(1, 3, kCentred),
          shaped(7, 37, kAll),
          shaped(150, 128, kAll),
          shaped(1300, 8, kAll),  // more teams than one strip of column sums
          shaped(9, 520, kAll),   // a team with idle threads, or a warp of three pieces
          shaped(6, 264, kAll),   // two pieces
          shaped(4, 2100, kAll),  // wider than a team
          shaped(5, 2056, kBranch),
          shaped(2, 4104, kBranch),
          shaped(21, 64, kConditions | kCentred),
          shaped(40, 128, kBranch | kBias | kDropout | kCentred),
          shaped(11, 301, kBranch),
          shaped(33, 24, kBranch | kConditions),
          shaped(9, 520, kTable | kShifted | kCentred),
          shaped(7, 37, kBert | kTable),
          shaped(10, 768, kBert),
          shaped(6, 264, kBert | kStreamOnly),
          shaped(2, 2100, kBert),
          shaped(40, 64, kBranch | kBias | kTable | kNoGain),
          {"dropout alone", lone_dropout},
          shaped(2048, 768, kAll | kLarge),
          shaped(2048, 768, kBert | kLarge)};
}

Case sized(Sizes& sizes) {
  const int64_t rows = sizes.count("rows", 2048), cols = sizes.count("cols", 768);
  const int dropout = sizes.flag("dropout", true) ? kDropout : 0;
  const int form = sizes.flag("post", false) ? kPost | kShifted : sizes.flag("adaln", true) ? kConditions : 0;
  return shaped(rows, cols, kBranch | kBias | kCentred | dropout | form);
}

const bool registered =
    add_kernels<forward, backward>(Reference::kKernels) && add_cases({"residual_norm", cases, true, sized});

}  // namespace
}  // namespace dlm
