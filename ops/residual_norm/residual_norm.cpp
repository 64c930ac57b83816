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
    expect(wanted ? term->rows && term->bias : !term->rows && !term->bias,
           "residual_norm: the gate, scale and shift come with `which`, and each with its bias");
    expect_shape("residual_norm: a condition", term->rows, norm.scale.rows.rows(), cols, dtype);
  }
}

ResidualTerms terms_of(const Branch& branch, const Normalisation& norm, const Tensor& which) {
  const auto views = [](const Conditioned<Tensor>& term) { return Conditioned<In>{term.rows, term.bias}; };
  return {branch.values,
          branch.bias,
          dropout_mask(branch.dropout, branch.stream, branch.ids),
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
  reads.insert(reads.end(), {read_rows("shift", op.shift.rows, op.which), {"shift_bias", op.shift.bias}});
  return {.reads = reads,
          .writes = {{"y", op.y}, {"sum", op.sum}, {"moments", op.moments}},
          .flops = (op.which ? 16.0 : 9.0) * op.x.size()};
}

OpDescription describe_backward(Device&, const ResidualNormBackward& op) {
  return {.reads = with_terms(op, {{"sum", op.sum}, {"dy", op.dy}, {"moments", op.moments}}),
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
          .flops = (op.which ? 28.0 : 15.0) * op.sum.size()};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Residual residual_norm(const Tensor& x, const Branch& branch, const Normalisation& norm, const Tensor& which,
                       DType dtype) {
  check_operands(x, branch, norm, which, dtype);
  Device& device = x.device();
  const bool adds = static_cast<bool>(branch.values);
  Residual result{adds ? empty_like(x) : x, Tensor(device, x.rows(), x.cols(), dtype)};
  const Tensor moments(device, x.rows(), 2);
  dispatch(device, ResidualNormForward{terms_of(branch, norm, which), x, adds ? result.sum.view() : Out{},
                                       result.normed, moments});
  if (!Tape::wants(x, branch.values, norm.gain)) return result;

  expect(x.gradient() && (!adds || branch.values.gradient()),
         "residual_norm: x and the branch need gradients");
  if (adds) result.sum.track();
  Branch saved = branch;
  if (!which) saved.values = {};
  Tape::record([&device, saved, norm, which, moments, sum = result.sum, dx = x.gradient(),
                dbranch = branch.values.gradient(), output = result.normed.track()] {
    // The stream's gradient flows through: it is updated where it lies, and then handed to x.
    const Tensor dsum = dbranch ? sum.gradient().take() : Tensor();
    Accum stream = dsum ? dsum.view() : dx.accumulate();
    stream.add = stream.add || dsum;
    dispatch(device,
             ResidualNormBackward{terms_of(saved, norm, which), output.take(), sum, moments, stream,
                                  dbranch.accumulate(), gradient_of(saved.bias), gradient_of(norm.gain),
                                  gradient_of(saved.gate), gradient_of(norm.scale), gradient_of(norm.shift)});
    if (dsum) pass_gradient(dx, dsum);
  });
  return result;
}

}  // namespace dlm
