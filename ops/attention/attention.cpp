#include "ops/attention/attention.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const AttentionForward& op) {
  return {.reads = {{"q", op.q},
                    {"k", op.k, op.mask.keys * op.k.cols},
                    {"v", op.v, op.mask.keys * op.v.cols},
                    {"sequences", op.mask.sequences}},
          .writes = {{"y", op.y}, {"log_sum", op.log_sum}},
          .flops = 4.0 * op.mask.pairs * op.q.cols,
          .arithmetic = op.q.dtype};
}

OpDescription describe_backward(Device&, const AttentionBackward& op) {
  return {.reads = {{"q", op.q},
                    {"k", op.k},
                    {"v", op.v},
                    {"dy", op.dy},
                    {"y", op.y},
                    {"log_sum", op.log_sum},
                    {"sequences", op.mask.sequences}},
          .writes = {{"dq", op.dq}, {"dk", op.dk}, {"dv", op.dv}},
          .flops = 8.0 * op.mask.pairs * op.q.cols,
          .arithmetic = op.q.dtype};
}

const bool described = describe_ops<describe_forward, describe_backward>();

}  // namespace

Mask::Mask(Device& device, const MaskRule& rule, const std::vector<Sequence>& list) {
  expect(rule.clean_block >= 0 && rule.group >= 1, "attention: blocks and groups need a positive size");
  std::vector<int32_t> table;
  for (const Sequence& s : list) {
    const bool all_see_all = rule.clean_block == MaskRule::kEverything && s.clean == s.keys;
    expect(s.first_query == query_rows && s.queries > 0 && s.first_key >= 0 && s.keys > 0 && s.clean >= 0 &&
               s.clean <= s.keys && (s.queries <= s.keys || all_see_all) && s.noisy_start >= 0 &&
               s.shift >= 0 && s.shift < rule.group,
           "attention: sequence ", table.size() / kSequenceColumns, " is malformed");
    keys_are_packed = keys_are_packed && s.first_key == key_rows;
    query_rows += s.queries;
    key_rows = std::max(key_rows, int64_t{s.first_key} + s.keys);
    view.most_queries = std::max(view.most_queries, s.queries);
    view.most_keys = std::max(view.most_keys, s.keys);
    view.keys += s.keys;
    for (int32_t query = 0; query < s.queries; ++query) {
      const Visible visible = visible_keys(rule, s, query);
      view.pairs += visible.prefix + visible.end - visible.begin;
    }
    table.insert(table.end(),
                 {s.first_query, s.queries, s.first_key, s.keys, s.clean, s.noisy_start, s.shift});
  }
  sequences = upload(device, table, kSequenceColumns);
  view.rule = rule;
  view.sequences = sequences;
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, int64_t head_size) {
  expect(head_size <= kLargestHead && k.cols() % head_size == 0 && q.cols() % k.cols() == 0,
         "attention: q of ", q.cols(), " and k of ", k.cols(), " columns do not divide into heads of ",
         head_size, " (at most ", kLargestHead, ")");
  expect_shape("attention: q", q, mask.query_rows, q.cols());
  expect_shape("attention: k", k, std::max(k.rows(), mask.key_rows), k.cols(), q.dtype());
  expect_shape("attention: v", v, k.rows(), k.cols(), q.dtype());
  Tensor y = empty_like(q);
  const Tensor log_sum(q.device(), q.rows(), q.cols() / head_size);
  dispatch(q.device(), AttentionForward{mask.view, head_size, q, k, v, y, log_sum});
  if (Tape::wants(q, k, v)) {
    expect(q.gradient() && k.gradient() && v.gradient() && mask.keys_are_packed && mask.key_rows == k.rows(),
           "attention: the backward pass needs packed keys and all three gradients");
    const Gradient output = y.track();
    Tape::record([mask, head_size, q, k, v, y, log_sum, output] {
      dispatch(q.device(), AttentionBackward{mask.view, head_size, output.take(), q, k, v, y, log_sum,
                                             q.gradient().accumulate(), k.gradient().accumulate(),
                                             v.gradient().accumulate()});
    });
  }
  return y;
}

}  // namespace dlm
