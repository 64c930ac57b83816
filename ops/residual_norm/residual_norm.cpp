#include "ops/residual_norm/residual_norm.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

void check_operands(const Tensor& x, const Branch& branch, const Normalisation& norm, const Tensor& which,
                    DType dtype) {
  const int64_t rows = x.rows(), cols = x.cols();
  expect_shape("residual_norm: x", x, rows, cols, DType::kF32);
  expect_shape("residual_norm: the branch", branch.values, rows, cols, dtype);
  expect_shape("residual_norm: ids", branch.ids, rows, 2, DType::kI32);
  expect_shape("residual_norm: which", which, rows, 1, DType::kI32);
  for (const Tensor* vector :
       {&norm.gain, &branch.bias, &branch.gate.bias, &norm.scale.bias, &norm.shift.bias})
    expect_shape("residual_norm: a gain or bias", *vector, 1, cols, DType::kF32);
  for (const Conditioned<Tensor>* term : {&branch.gate, &norm.scale, &norm.shift}) {
    const bool wanted = which && (term != &branch.gate || branch.values);
    expect(wanted ? term->rows && term->bias
                  : !term->rows && (!term->bias || (term == &norm.shift && norm.gain)),
           "residual_norm: the gate, scale and shift come with `which`, and each with its bias");
    expect_shape("residual_norm: a condition", term->rows, norm.scale.rows.rows(), cols, dtype);
  }
  expect(!which || (norm.gain && !norm.post && !branch.table),
         "residual_norm: adaLN is a pre-norm with no table");
  expect(branch.values || !branch.bias, "residual_norm: a bias needs its branch");
  expect(branch.dropout >= 0 && branch.dropout < 1, "dropout: the rate must be at least 0 and below 1");
  expect(branch.dropout == 0 || branch.ids, "dropout: a mask needs its rows' ids");
  expect_shape("residual_norm: the table", branch.table, branch.table.rows(), cols, dtype);
  expect(!branch.table || (branch.rows.index.rows() == rows && branch.rows.largest < branch.table.rows()),
         "residual_norm: each row needs a row of the table");
}

ResidualTerms terms_of(const Branch& branch, const Normalisation& norm, const Tensor& which, DType dtype) {
  using enum ResidualForm;
  const auto views = [](const Conditioned<Tensor>& term) { return Conditioned<In>{term.rows, term.bias}; };
  const auto threshold = static_cast<uint32_t>(branch.dropout * 65536);
  const ResidualForm plain = norm.post || !norm.gain ? kPostNorm : kPreNorm;
  return {which ? kAdaLn : plain,
          dtype,
          branch.values,
          branch.bias,
          {branch.ids, branch.stream, threshold, 65536.f / (65536 - threshold)},
          norm.gain,
          norm.centred,
          norm.eps,
          which,
          views(branch.gate),
          views(norm.scale),
          views(norm.shift)};
}

Accum gradient_of(const Tensor& term) {
  expect(!term || term.gradient(), "residual_norm: the backward pass needs a gradient for every term");
  return term.gradient().accumulate();
}

Conditioned<Accum> gradient_of(const Conditioned<Tensor>& term) {
  return {gradient_of(term.rows), gradient_of(term.bias)};
}

// A sampler's table of conditions may have more rows than are read.
Operand read_rows(const char* name, const In& rows, const In& which) {
  return {name, rows, std::min(rows.rows, which.rows) * rows.cols};
}

std::vector<Operand> with_terms(const ResidualTerms& op, std::vector<Operand> operands) {
  operands.insert(operands.end(), {{"branch", op.branch},
                                   read_rows("scale", op.scale.rows, op.which),
                                   read_rows("gate", op.gate.rows, op.which),
                                   {"gain", op.gain},
                                   {"branch_bias", op.branch_bias},
                                   {"scale_bias", op.scale.bias},
                                   {"gate_bias", op.gate.bias},
                                   {"which", op.which},
                                   {"ids", op.mask.ids}});
  return operands;
}

OpDescription describe_forward(Device&, const ResidualNormForward& op) {
  std::vector<Operand> reads = with_terms(op, {{"x", op.x}});
  reads.insert(reads.end(), {read_rows("shift", op.shift.rows, op.which),
                             {"shift_bias", op.shift.bias},
                             read_rows("table", op.table, op.rows),
                             {"rows", op.rows}});
  return {.reads = reads,
          .writes = {{"y", op.y}, {"wide_y", op.wide_y}, {"sum", op.sum}, {"moments", op.moments}},
          .flops = (op.which ? 16.0 : 9.0) * op.x.size(),
          .equation = op.form == ResidualForm::kPostNorm
                          ? "y = x + table[rows] + dropout(branch), normalised if there is a gain"
                      : op.table ? "sum = x + table[rows] + dropout(branch), y = norm(sum)"
                                 : "sum = x + gate·dropout(branch), y = norm(sum)·(1 + scale) + shift"};
}

OpDescription describe_backward(Device&, const ResidualNormBackward& op) {
  return {.reads = with_terms(
              op, {{"sum", op.sum}, {"dy", op.dy}, {"dwide_y", op.dwide_y}, {"moments", op.moments}}),
          .writes = {{"dx", op.dx},
                     {"dbranch", op.dbranch},
                     {"dbranch_bias", op.dbranch_bias},
                     {"dgain", op.dgain},
                     {"dgate", op.dgate.rows},
                     {"dscale", op.dscale.rows},
                     {"dshift", op.dshift.rows},
                     {"dgate_bias", op.dgate.bias},
                     {"dscale_bias", op.dscale.bias},
                     {"dshift_bias", op.dshift.bias}},
          .flops = (op.which ? 28.0 : 15.0) * op.dx.size(),
          .equation = "dx += norm's gradient, dbranch += dropout(gate·dx)"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Residual residual_norm(const Tensor& x, const Branch& branch, const Normalisation& norm, const Tensor& which,
                       DType dtype) {
  check_operands(x, branch, norm, which, dtype);
  Device& device = x.device();
  const ResidualTerms terms = terms_of(branch, norm, which, dtype);
  const bool post = terms.form == ResidualForm::kPostNorm, adds = post || branch.values || branch.table;
  const bool tracked = Tape::wants(x, branch.values, branch.table, norm.gain);
  const bool is_wide = device.storage(dtype) == x.dtype();
  const auto rounded_if = [&](bool wanted) {
    return wanted ? Tensor(device, x.rows(), x.cols(), dtype) : Tensor();
  };
  Tensor stream = adds ? empty_like(x) : x, y = rounded_if(!post || (norm.rounds && !is_wide));
  const Tensor sum = post ? rounded_if(tracked && norm.gain) : stream;
  const Tensor moments = norm.gain ? Tensor(device, x.rows(), 2) : Tensor();
  dispatch(device, ResidualNormForward{terms, x, branch.table, branch.rows.index, adds ? sum.view() : Out{},
                                       y, post ? stream.view() : Out{}, moments});
  if (tracked) {
    expect(adds || x.gradient(), "residual_norm: x needs a gradient");
    expect(!branch.bias || branch.values.gradient(), "residual_norm: a branch with a bias needs a gradient");
    Branch saved = branch;
    if (!which) saved.values = {};
    Tape::record([&device, saved, norm, which, dtype, post, sum, moments, dx = x.gradient(),
                  dbranch = branch.values.gradient(), dstream = adds ? stream.track() : Gradient(),
                  dy = y.track()] {
      // With pre-norm the stream's gradient flows through: it is updated where it lies, and then handed to x.
      const Tensor arriving = dstream.take(), s = post ? empty_like(arriving) : arriving;
      Accum target = s ? s.view() : dx.accumulate();
      if (s) target.add = !post;
      dispatch(device,
               ResidualNormBackward{terms_of(saved, norm, which, dtype), dy.take(),
                                    post ? arriving.view() : In{}, sum, moments, target, dbranch.accumulate(),
                                    gradient_of(saved.bias), gradient_of(norm.gain), gradient_of(saved.gate),
                                    gradient_of(norm.scale), gradient_of(norm.shift)});
      add_to_rows(saved.table.gradient(), saved.rows, s);
      if (s) pass_gradient(dx, s);
    });
  }
  return {stream, post && is_wide ? stream : y};
}

Tensor dropout(const Tensor& x, float rate, const Stream& stream, const Tensor& ids) {
  const Branch branch{.values = x, .dropout = rate, .stream = stream, .ids = ids};
  return residual_norm(zeros(x.device(), x.rows(), x.cols()), branch, {}, {}, x.dtype()).normed;
}

}  // namespace dlm
