#pragma once

#include "ops/dropout/dropout.h"

namespace dlm {

// A vector for each row n, as adaLN (Peebles & Xie, 2023) makes it: rows[which[n]] + bias. The bias is fp32.
// Row 0 is shared by any number of rows. For the backward pass, each later one belongs to exactly one.
template <class Matrix>
struct Conditioned {
  Matrix rows, bias;
};

// What a block's attention or MLP adds to the residual stream, before the bias of its last matmul.
struct Branch {
  Tensor values, bias;  // the bias is optional
  Conditioned<Tensor> gate;
  float dropout = 0;
  Stream stream;
  Tensor ids;  // as dropout takes them
};

struct Normalisation {
  Tensor gain;
  bool centred;  // LayerNorm, or else RMSNorm
  float eps;
  Conditioned<Tensor> scale, shift;
};

struct Residual {
  Tensor sum;     // fp32. With no branch it is x
  Tensor normed;  // y
};

// All that lies between one branch's last matmul and the next one's first, in one pass over fp32 x [N, C].
//   forward   b = dropout(values + bias),  sum = x + gate·b
//             n = (sum - m)·r, with norm's m and r,  y = n·gain·(1 + scale) + shift
//   backward  g = dy·gain·(1 + scale),  s = dsum + r·(g - n·mean(g·n) - mean(g) if centred)
//             dx += s,  dvalues += dropout(s·gate),  dgate += s·b
//             dgain += dy·n·(1 + scale),  dscale += dy·n·gain,  dshift += dy
//             and each bias gets the sum over rows of what its term got
// Without `which` there is no gate, scale or shift. y, the branch and the conditions' rows have type `dtype`.
// Saves sum, m, r, the conditions and, under a gate, the branch. Memory-bound.
Residual residual_norm(const Tensor& x, const Branch& branch, const Normalisation& norm, const Tensor& which,
                       DType dtype);

struct ResidualTerms {
  In branch, branch_bias;
  DropoutMask mask;
  In gain;
  bool centred;
  float eps;
  In which;
  Conditioned<In> gate, scale, shift;
};

struct ResidualNormForward : ResidualTerms {
  static constexpr const char* kName = "residual_norm";
  In x;
  Out sum;  // present if the branch is
  Out y;
  Out moments;  // fp32 [N, 2]: m and r
};

// The gradient of each term of the forward pass is present. The branch itself is present only under a gate.
struct ResidualNormBackward : ResidualTerms {
  static constexpr const char* kName = "residual_norm_backward";
  In dy, sum, moments;
  Accum dx;  // with a branch it holds dsum, and `add` is set
  Accum dbranch, dbranch_bias, dgain;
  Conditioned<Accum> dgate, dscale, dshift;
};

}  // namespace dlm
