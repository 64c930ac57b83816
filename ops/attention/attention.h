#pragma once

#include "ops/attention/mask.h"
#include "ops/rope/rope.h"

namespace dlm {

// The sequences of a batch, uploaded once for all layers. Their queries come in order. A row of q in a gap
// between them costs nothing, and its y and dq are zero.
struct Mask {
  Mask() = default;
  Mask(Device& device, const MaskRule& rule, const std::vector<Sequence>& list);
  Mask(Parcel& parcel, const MaskRule& rule, const std::vector<Sequence>& list);

  Tensor sequences;
  MaskView view{};
  int64_t query_rows = 0, key_rows = 0;
  bool keys_are_packed = true;  // as the queries are; a KV cache's are not
  bool has_gaps = false;
};

constexpr int64_t kLargestHead = 128;

// Attention for q [N, heads·d] and k, v [M, kv_heads·d], all of one type. Neighbouring query heads share a
// key head. Kernels work tile by tile with a running softmax (Dao et al., 2022) and skip the tiles that the
// mask leaves empty, so no queries×keys tensor exists.
//   forward   S = q·kᵀ / sqrt(d),  P = softmax(S) over the visible keys,  y = P·v
//   backward  dP = dy·vᵀ,  dS = P·(dP - Σ_d dy·y) / sqrt(d)
//             dq += dS·k,  dk += dSᵀ·q,  dv += Pᵀ·dy
// Saves q, k, v, y and each row's log Σ exp S. 4d FLOPs forward for each visible pair and head, 8d backward.
//
// With a rotation, q and k have the same rows and are first turned in place, as by `rope_in_place`. Nothing
// else may then read them. If they `are_turned` already, only their gradients are turned back.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const Mask& mask, int64_t head_size,
                 const Rotation& rotation = {}, bool are_turned = false);

struct AttentionForward {
  static constexpr const char* kName = "attention";
  MaskView mask;
  int64_t head_size;
  In q, k, v;
  Out y;
  Out log_sum;  // fp32 [N, heads], a natural logarithm
};

// The same, after turning q and k in place. Composed of Rope and AttentionForward, for a device that has no
// kernel for it.
struct RotaryAttentionForward : AttentionForward {
  static constexpr const char* kName = "rotary_attention";
  RotationTerms<In> rotation;
  bool has_gaps = false;
};

void rotate_then_attend(Device& device, const RotaryAttentionForward& op);

// Every row of k belongs to exactly one sequence, and all three gradients are present.
struct AttentionBackward {
  static constexpr const char* kName = "attention_backward";
  MaskView mask;
  int64_t head_size;
  In dy, q, k, v, y, log_sum;
  Accum dq, dk, dv;
};

// The same, with dq and dk turned back, and never added to. Composed of AttentionBackward and Rope, for a
// device that has no kernel for it.
struct RotaryAttentionBackward : AttentionBackward {
  static constexpr const char* kName = "rotary_attention_backward";
  RotationTerms<In> rotation;
};

}  // namespace dlm
