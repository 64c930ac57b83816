#pragma once

#include "engine/random.h"
#include "engine/tensor.h"

namespace dlm {

constexpr int64_t kLargestLatent = 32;

// The logits of N rows over V tokens, which kernels make tile by tile and never hold whole:
//   h = hidden·weightᵀ + bias,  logits = cap·tanh(h / cap) + query·tableᵀ,  x = softmax(logits)
// The second term is the diffusion's prior. It can reach 10⁶, so it is always fp32.
template <class Matrix>
struct LogitTerms {
  Matrix hidden, weight;  // [N, C] and [V, C], of one type
  Matrix bias;            // fp32 [1, V], optional
  float cap = 0;          // 0 leaves h as it is
  Matrix query, table;    // fp32 [N, D] and [V, D], optional
};
using Logits = LogitTerms<Tensor>;

struct Prediction {
  Tensor cross_entropy;  // [N, 1], if there are targets
  Tensor estimate;       // [N, D], if there is a table
};

//   forward   cross_entropy = -log x[target],  estimate = x·table
//   backward  dlogits = x·(dce + (table - estimate)·destimate) - dce·[v = target]
//             dh = dlogits·(1 - tanh²),  dhidden += dh·weight,  dweight += dhᵀ·hidden,  dbias += Σ_rows dh
//             dquery += dlogits·table,  dtable += dlogitsᵀ·query + xᵀ·destimate
// Saves its operands, the estimate and two numbers a row; the backward pass makes the logits again. It
// starts from the saved hidden·weightᵀ where the device has the bytes to spare.
Prediction vocabulary_head(const Logits& logits, const Tensor& targets = {});

// The same with no prior: the next-token loss.
Tensor cross_entropy(const Logits& logits, const Tensor& targets);

// How a token is picked: the largest of logits + temperature·Gumbel noise, the lowest index on a tie. That is
// a draw from softmax(logits / temperature), and the top token at 0. Token v's noise is -log(-log u), with
// u the stream's uniform for element v of the row that `ids` [N, 2] names.
template <class Matrix>
struct DrawRule {
  float temperature = 0;
  Stream stream;
  Matrix ids;
};
using Draw = DrawRule<Tensor>;

struct Choice {
  Tensor token;       // int32 [N, 1]
  Tensor confidence;  // [N, 1]: the largest of x
  Tensor estimate;
};

// For sampling. It has no backward.
Choice choose_tokens(const Logits& logits, const Draw& draw);
// The same, into tensors that are there already. The confidence has the second column of `softmax` below.
void choose_tokens(const Logits& logits, const Draw& draw, const Choice& choice);
Choice empty_choice(const Logits& logits, int64_t confidence_cols);
void expect_choice_for(const Logits& logits, const Choice& choice, int64_t confidence_cols);

struct HeadForward {
  static constexpr const char* kName = "head";
  LogitTerms<In> logits;
  In targets;  // optional, with cross_entropy
  Out cross_entropy, estimate;
  // fp32 [N, 2]: 1 / Σ exp(logit - largest), which is the largest of x, then the largest logit. One
  // log Σ exp would lose the sum beside a huge prior.
  Out softmax;
  DrawRule<In> draw;
  Out token;     // optional
  Out products;  // optional [N, V], with rows padded to a multiple of 8: hidden·weightᵀ, in their type or
                 // fp32
};

// The gradient of each term that is present is present too.
struct HeadBackward {
  static constexpr const char* kName = "head_backward";
  LogitTerms<In> logits;
  In targets, softmax, estimate;
  In dcross_entropy, destimate;  // each present if its output is
  Accum dhidden, dweight, dbias, dquery, dtable;
  InOut products;  // if the forward pass had them. They end as scratch
};

}  // namespace dlm
