#include "ops/head/head.h"

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "ops/copy/copy.h"

namespace dlm {
namespace {

LogitTerms<In> views_of(const Logits& l) {
  const int64_t rows = l.hidden.rows(), vocabulary = l.weight.rows();
  expect_shape("head: weight", l.weight, vocabulary, l.hidden.cols(), l.hidden.dtype());
  expect_shape("head: bias", l.bias, 1, vocabulary, DType::kF32);
  expect_shape("head: query", l.query, rows, l.table.cols(), DType::kF32);
  expect_shape("head: table", l.table, vocabulary, l.query.cols(), DType::kF32);
  expect(l.table.cols() <= kLargestLatent, "head: the table is wider than ", kLargestLatent);
  return {l.hidden, l.weight.for_products(), l.bias, l.cap, l.query, l.table};
}

bool is_absent_or_tracked(const Tensor& tensor) { return !tensor || tensor.gradient(); }

// In the operands' type if the device keeps that one, or else in fp32.
Tensor room_for_products(const Logits& logits) {
  const Tensor& hidden = logits.hidden;
  const int64_t vocabulary = logits.weight.rows(), padded = round_up(vocabulary, 8);
  for (const DType kept : {hidden.dtype(), DType::kF32}) {
    if (hidden.rows() * padded * size_of(kept) < hidden.device().spare_bytes(kept))
      return Tensor(hidden.device(), hidden.rows(), padded, kept).col_range(0, vocabulary);
  }
  return {};
}

// Of the forward pass: the logits' two products, and the estimate.
double product_flops(const LogitTerms<In>& l) {
  return 2.0 * l.hidden.rows * l.weight.rows * (l.hidden.cols + 2 * l.table.cols);
}

std::vector<Operand> with_logits(const LogitTerms<In>& l, std::vector<Operand> others) {
  others.insert(
      others.begin(),
      {{"hidden", l.hidden}, {"weight", l.weight}, {"table", l.table}, {"query", l.query}, {"bias", l.bias}});
  return others;
}

// Kept products are in one device's memory, and another does without.
Tensor without_products(Device&, void* forward) {
  static_cast<HeadForward*>(forward)->products = {};
  return {};
}

OpDescription describe_forward(Device&, const HeadForward& op) {
  return {.reads = with_logits(op.logits, {{"targets", op.targets}, {"ids", op.draw.ids}}),
          .writes = {{"softmax", op.softmax},
                     {"cross_entropy", op.cross_entropy},
                     {"estimate", op.estimate},
                     {"token", op.token}},
          .flops = product_flops(op.logits),
          .arithmetic = op.logits.hidden.dtype,
          .amplifies_rounding = true,
          .lay_out_for = without_products,
          .kind = Work::kProducts,
          .equation =
              "x_θ = softmax(cap(hidden·weightᵀ + bias) + query·tableᵀ), estimate = x_θ·table (Clock's Eqs. "
              "31, 32)"};
}

// What the forward pass saved fits the logits only as that device rounded them, so the CPU makes its own.
Tensor remake_saved(Device& cpu, void* backward) {
  HeadBackward& op = *static_cast<HeadBackward*>(backward);
  op.products = {};
  dispatch(cpu, HeadForward{op.logits, {}, {}, op.estimate, op.softmax});
  return {};
}

OpDescription describe_backward(Device&, const HeadBackward& op) {
  return {.reads = with_logits(op.logits, {{"targets", op.targets},
                                           {"softmax", op.softmax},
                                           {"estimate", op.estimate},
                                           {"dcross_entropy", op.dcross_entropy},
                                           {"destimate", op.destimate}}),
          .writes = {{"dhidden", op.dhidden},
                     {"dweight", op.dweight},
                     {"dbias", op.dbias},
                     {"dquery", op.dquery},
                     {"dtable", op.dtable}},
          .flops = 2 * product_flops(op.logits),
          .arithmetic = op.logits.hidden.dtype,
          .amplifies_rounding = true,
          .lay_out_for = remake_saved,
          .kind = Work::kProducts,
          .equation = "dlogits = x_θ·(dce + (table - estimate)·destimate) - dce·[v = target]"};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Prediction vocabulary_head(const Logits& logits, const Tensor& targets) {
  Device& device = logits.hidden.device();
  const int64_t rows = logits.hidden.rows();
  expect_shape("head: targets", targets, rows, 1, DType::kI32);
  Prediction result{targets ? Tensor(device, rows, 1) : Tensor(),
                    logits.table ? empty_like(logits.query) : Tensor()};
  const Tensor softmax(device, rows, 2);
  const bool tracked = Tape::wants(logits.hidden, logits.weight, logits.bias, logits.query, logits.table);
  const Tensor products = tracked ? room_for_products(logits) : Tensor();
  dispatch(device,
           HeadForward{
               views_of(logits), targets, result.cross_entropy, result.estimate, softmax, {}, {}, products});
  if (!tracked) return result;

  for (const Tensor* term : {&logits.hidden, &logits.weight, &logits.bias, &logits.query, &logits.table}) {
    expect(is_absent_or_tracked(*term), "head: the backward pass needs a gradient for every term");
  }
  result.cross_entropy.track();
  result.estimate.track();
  Tape::record([&device, logits, targets, softmax, products, estimate = result.estimate,
                loss = result.cross_entropy.gradient()] {
    dispatch(device, HeadBackward{views_of(logits), targets, softmax, estimate, loss.take(),
                                  estimate.gradient().take(), logits.hidden.gradient().accumulate(),
                                  logits.weight.gradient().accumulate(), logits.bias.gradient().accumulate(),
                                  logits.query.gradient().accumulate(), logits.table.gradient().accumulate(),
                                  products});
  });
  return result;
}

Tensor cross_entropy(const Logits& logits, const Tensor& targets) {
  return vocabulary_head({logits.hidden, logits.weight, logits.bias, logits.cap}, targets).cross_entropy;
}

Choice empty_choice(const Logits& logits, int64_t confidence_cols) {
  Device& device = logits.hidden.device();
  const int64_t rows = logits.hidden.rows();
  return {Tensor(device, rows, 1, DType::kI32), Tensor(device, rows, confidence_cols),
          logits.table ? empty_like(logits.query) : Tensor()};
}

void expect_choice_for(const Logits& logits, const Choice& choice, int64_t confidence_cols) {
  const int64_t rows = logits.hidden.rows();
  expect(choice.token && choice.confidence && !choice.estimate == !logits.table,
         "head: a result has no room");
  expect_shape("head: token", choice.token, rows, 1, DType::kI32);
  expect_shape("head: confidence", choice.confidence, rows, confidence_cols, DType::kF32);
  expect_shape("head: estimate", choice.estimate, rows, logits.table.cols(), DType::kF32);
}

void choose_tokens(const Logits& logits, const Draw& draw, const Choice& choice) {
  expect(draw.temperature == 0 || draw.ids, "head: a draw needs its rows' ids");
  expect_shape("head: ids", draw.ids, logits.hidden.rows(), 2, DType::kI32);
  expect_choice_for(logits, choice, 2);
  dispatch(logits.hidden.device(), HeadForward{views_of(logits),
                                               {},
                                               {},
                                               choice.estimate,
                                               choice.confidence,
                                               {draw.temperature, draw.stream, draw.ids},
                                               choice.token});
}

Choice choose_tokens(const Logits& logits, const Draw& draw) {
  const Choice choice = empty_choice(logits, 2);
  choose_tokens(logits, draw, choice);
  return {choice.token, cast(choice.confidence.col_range(0, 1), DType::kF32), choice.estimate};
}

}  // namespace dlm
