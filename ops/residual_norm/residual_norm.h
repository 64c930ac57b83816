#pragma once

#include <array>

#include "engine/random.h"
#include "ops/embedding/embedding.h"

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
  Tensor ids;  // int32 [N, 2]: each row's example and its place there, which name its mask
  // Optional, and without adaLN: a table, such as of positions or times, and the row of it that each row
  // adds.
  Tensor table;
  RowIndex rows;
};

struct Normalisation {
  Tensor gain;   // without it nothing is normalised, and y is the sum
  bool centred;  // LayerNorm, or else RMSNorm
  float eps;
  Conditioned<Tensor> scale, shift;  // without adaLN the shift may still have a bias
  bool post = false;                 // BERT's order: the stream goes on from y, and not from the sum
  bool rounds = true;                // false if nothing reads `normed`, which may then be absent
};

struct Residual {
  Tensor sum;     // fp32: the stream from here on
  Tensor normed;  // y
};

// All that lies between one branch's last matmul and the next one's first, in one pass over fp32 x [N, C].
//   forward   b = dropout(values + bias),  sum = x + table[rows] + gate·b
//             n = (sum - m)·r, with norm's m and r,  y = n·gain·(1 + scale) + shift
//   backward  g = dy·gain·(1 + scale),  s = dsum + r·(g - n·mean(g·n) - mean(g) if centred)
//             dx += s,  dtable[rows] += s,  dvalues += dropout(s·gate),  dgate += s·b
//             dgain += dy·n·(1 + scale),  dscale += dy·n·gain,  dshift += dy
//             and each bias gets the sum over rows of what its term got
// adaLN's gate, scale and shift come with `which`. y, the branch, the table and the conditions' rows have
// type `dtype`. Saves sum, m, r, the conditions and, under a gate, the branch. It draws the mask again.
// Memory-bound.
Residual residual_norm(const Tensor& x, const Branch& branch, const Normalisation& norm, const Tensor& which,
                       DType dtype);

// y = keep·x / (1 - rate), on its own. It moves more memory than it needs to.
Tensor dropout(const Tensor& x, float rate, const Stream& stream, const Tensor& ids);

// A word of the stream decides two columns: its low half the even one, and its high half the odd one. A
// column is kept, and scaled, if those 16 bits are at least `threshold`. At 0 the ids are never read.
struct DropoutMask {
  In ids;
  Stream stream;
  uint32_t threshold = 0;
  float scale = 1;
};

// Kernels are compiled once for each. Only the last may have no gain, and then has no sum or moments.
enum class ResidualForm { kPreNorm, kAdaLn, kPostNorm };

struct ResidualTerms {
  ResidualForm form;
  DType compute;
  In branch, branch_bias;
  DropoutMask mask;
  In gain;
  bool centred;
  float eps;
  In which;
  Conditioned<In> gate, scale, shift;
};

// Calls run(form), with the form as a constant.
template <class Run>
void with_form(const ResidualTerms& op, const Run& run) {
  using enum ResidualForm;
  if (op.form == kAdaLn) return run(std::integral_constant<ResidualForm, kAdaLn>());
  if (op.form == kPostNorm) return run(std::integral_constant<ResidualForm, kPostNorm>());
  run(std::integral_constant<ResidualForm, kPreNorm>());
}

struct ResidualNormForward : ResidualTerms {
  static constexpr const char* kName = "residual_norm";
  In x, table, rows;
  // Present if anything is added. With post-norm it is only for the backward pass, and has the compute type.
  Out sum;
  Out y, wide_y;  // post-norm writes y in fp32, and may leave out the other
  Out moments;    // fp32 [N, 2]: m and r
};

// The gradient of each term of the forward pass is present. The branch itself is present only under a gate.
struct ResidualNormBackward : ResidualTerms {
  static constexpr const char* kName = "residual_norm_backward";
  In dy, dwide_y, sum, moments;
  Accum dx;  // with pre-norm it holds dsum, if there is one, and `add` is set
  Accum dbranch, dbranch_bias, dgain;
  Conditioned<Accum> dgate, dscale, dshift;

  // The sums down the columns. A condition has two: over all rows for its bias, then over the clean ones.
  enum Sum { kGain, kBranchBias, kShift, kScale = kShift + 2, kGate = kScale + 2, kSums = kGate + 2 };
  DLM_HOST_DEVICE static constexpr int sums_of(ResidualForm form) {
    return form == ResidualForm::kAdaLn ? kSums : kShift + 1;
  }
  std::array<Accum, kSums> column_sums() const {
    return {dgain, dbranch_bias, dshift.bias, dshift.rows, dscale.bias, dscale.rows, dgate.bias, dgate.rows};
  }
};

}  // namespace dlm
