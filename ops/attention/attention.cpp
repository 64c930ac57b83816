#include "ops/attention/attention.h"

#include <algorithm>

#include "engine/kernel_table.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "engine/tools/op_watch.h"

namespace dlm {
namespace {

OpDescription describe_forward(Device&, const AttentionForward& op) {
  return {.reads = {{"q", op.q},
                    {"k", op.k, op.mask.keys * op.k.cols},
                    {"v", op.v, op.mask.keys * op.v.cols},
                    {"sequences", op.mask.sequences}},
          .writes = {{"y", op.y}, {"log_sum", op.log_sum}},
          .flops = 4.0 * op.mask.pairs * op.q.cols,
          .arithmetic = op.q.dtype,
          .kind = Work::kAttention,
          .equation = "y = softmax(q·kᵀ / sqrt(d))·v, over the keys that the mask shows"};
}

OpDescription describe_rotary_forward(Device& device, const RotaryAttentionForward& op) {
  OpDescription description = describe_forward(device, op);
  description.reads = {{"v", op.v},
                       {"sequences", op.mask.sequences},
                       {"positions", op.rotation.positions},
                       {"table", op.rotation.table}};
  description.updates = {{"q", op.q}, {"k", op.k}};
  return description;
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
          .arithmetic = op.q.dtype,
          .kind = Work::kAttention,
          .equation = "dq += dS·k, dk += dSᵀ·q, dv += Pᵀ·dy, with P = softmax(S)"};
}

OpDescription describe_rotary(Device& device, const RotaryAttentionBackward& op) {
  OpDescription description = describe_backward(device, op);
  description.reads.insert(description.reads.end(),
                           {{"positions", op.rotation.positions}, {"table", op.rotation.table}});
  description.equation = "dq = dS·k and dk = dSᵀ·q, turned back by θ; dv += Pᵀ·dy";
  return description;
}

void differentiate_then_rotate(Device& device, const RotaryAttentionBackward& op) {
  dispatch<AttentionBackward>(device, op);
  rotate_both(device, op.dq, op.dk, op.rotation, -1);
}

const bool described =
    describe_ops<describe_forward, describe_rotary_forward, describe_backward, describe_rotary>() &&
    add_kernels<rotate_then_attend, differentiate_then_rotate>(kComposed);

}  // namespace

void rotate_then_attend(Device& device, const RotaryAttentionForward& op) {
  rotate_both(device, op.q, op.k, op.rotation, 1);
  dispatch<AttentionForward>(device, op);
}

Mask::Mask(Device& device, const MaskRule& rule, const std::vector<Sequence>& list) {
  Parcel parcel(device, kSequenceColumns * std::ssize(list));
  *this = Mask(parcel, rule, list);
  parcel.send();
}

Mask::Mask(Parcel& parcel, const MaskRule& rule, const std::vector<Sequence>& list) {
  expect(rule.clean_block >= 0 && rule.group >= 1, "attention: blocks and groups need a positive size");
  std::vector<int32_t> table;
  for (const Sequence& s : list) {
    const bool all_see_all = rule.clean_block == MaskRule::kEverything && s.clean == s.keys;
    expect(s.first_query >= query_rows && s.queries > 0 && s.first_key >= 0 && s.keys > 0 && s.clean >= 0 &&
               s.clean <= s.keys && (s.queries <= s.keys || all_see_all) && s.noisy_start >= 0 &&
               s.shift >= 0 && s.shift < rule.group,
           "attention: sequence ", table.size() / kSequenceColumns, " is malformed");
    keys_are_packed = keys_are_packed && s.first_key == key_rows;
    has_gaps = has_gaps || s.first_query > query_rows;
    query_rows = int64_t{s.first_query} + s.queries;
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
  sequences = parcel.add(table, kSequenceColumns);
  view.rule = rule;
  view.sequences = sequences;
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, int64_t head_size,
                 const Rotation& rotation, bool are_turned) {
  expect(head_size <= kLargestHead && k.cols() % head_size == 0 && q.cols() % k.cols() == 0,
         "attention: q of ", q.cols(), " and k of ", k.cols(), " columns do not divide into heads of ",
         head_size, " (at most ", kLargestHead, ")");
  expect_shape("attention: q", q, mask.query_rows, q.cols());
  expect_shape("attention: k", k, std::max(k.rows(), mask.key_rows), k.cols(), q.dtype());
  expect_shape("attention: v", v, k.rows(), k.cols(), q.dtype());
  Device& device = q.device();
  if (rotation.table) {
    expect(rotation.table.cols() == head_size && k.rows() == q.rows(),
           "attention: q and k cannot be turned alike");
    expect_shape("attention: positions", rotation.positions, q.rows(), 1, DType::kI32);
  }
  Tensor y = empty_like(q);
  const Tensor log_sum(device, q.rows(), q.cols() / head_size);
  if (mask.has_gaps) {
    fill_zero(y);
    fill_zero(log_sum);
  }
  const AttentionForward forward{mask.view, head_size, q, k, v, y, log_sum};
  if (rotation.table && !are_turned) {
    const RotaryAttentionForward rotary{forward, {rotation.positions, rotation.table}, mask.has_gaps};
    // A trace shows the two parts.
    OpWatch::active != nullptr ? rotate_then_attend(device, rotary) : dispatch(device, rotary);
  } else {
    dispatch(device, forward);
  }
  if (!Tape::wants(q, k, v)) return y;

  expect(q.gradient() && k.gradient() && v.gradient() && mask.keys_are_packed && mask.key_rows == k.rows(),
         "attention: the backward pass needs packed keys and all three gradients");
  const Gradient output = y.track();
  Tape::record([&device, mask, head_size, rotation, q, k, v, y, log_sum, output] {
    const Tensor dy = output.take();
    const AttentionBackward op{mask.view,
                               head_size,
                               dy,
                               q,
                               k,
                               v,
                               y,
                               log_sum,
                               q.gradient().accumulate(),
                               k.gradient().accumulate(),
                               v.gradient().accumulate()};
    if (mask.has_gaps && !op.dq.add) fill_zero(device, op.dq);
    if (!rotation.table) return dispatch(device, op);
    expect(!op.dq.add && !op.dk.add, "attention: another op has read the turned q or k");
    dispatch(device, RotaryAttentionBackward{op, {rotation.positions, rotation.table}});
  });
  return y;
}

}  // namespace dlm
