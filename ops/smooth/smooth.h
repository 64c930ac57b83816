#pragma once

#include "engine/random.h"
#include "engine/tensor.h"

namespace dlm {

constexpr int kWidestKey = 32;

// A fixed table E, ready for any number of calls.
template <class Matrix>
struct TableParts {
  Matrix values;      // [V, d], in the compute type
  Matrix half_norms;  // fp32 [V, 1]: ½|E[v]|², of the values as they were rounded
  Matrix packed;      // the values again, laid out as the device likes; absent if it needs no copy
  Matrix keys;        // fp32 [V, D], in a keyed table
};
using SmoothingTable = TableParts<Tensor>;

// Prepare it again whenever `table` changes. Shares its memory if it already has the compute type.
SmoothingTable smoothing_table(const Tensor& table, DType compute);
// A table whose clean scores are query·keys[v] + bias[v], for an fp32 query [N, D] and bias [1, V]. It holds
// -bias in place of the half norms, and its scores have no other term.
SmoothingTable keyed_table(const Tensor& values, const Tensor& keys, const Tensor& bias);

// The scores of N rows over V tokens, in fp32, which kernels make tile by tile:
//   scores[n, v] = keep[n]·state[slot[n], v] + weight[n]·clean[n, v] + spread[n]·ε[n, v]
// It needs `mix` or `query`. A term whose operand is absent is zero.
template <class Matrix>
struct ScoreTerms {
  Matrix mix;  // fp32 [N, 3]: keep, weight, spread. Without it they are 0, 1 and 0

  // At most one of these. The query is rounded to the table's type.
  Matrix query;  // [N, d]: clean = -½|query - E[v]|²
  Matrix token;  // int32 [N, 1]: clean = +1 at the token, and -1 elsewhere

  // ε is the stream's normal for element v of the row that `ids` names: int32 [N, 2], the example and the
  // position. A third column, if there is one, is added to the stream's step.
  Stream stream;
  Matrix ids;

  // fp32 [any, V], overwritten with the scores as they stand above, with no shift. A row whose keep is 0
  // does not read it. `slots` is int32 [N, 1], all different; without it row n has slot n.
  Matrix state, slots;
};
using Scores = ScoreTerms<Tensor>;
enum MixColumn { kMixKeep, kMixWeight, kMixSpread, kMixColumns };

struct SmoothingOutputs {
  bool mean = false, token = false, confidence = false;
};

// Each is present if it was asked for.
struct Smoothed {
  Tensor mean;        // fp32 [N, d]: softmax(scores)·E
  Tensor token;       // int32 [N, 1]: the largest score's, the lowest index on a tie
  Tensor confidence;  // fp32 [N, 1]: the largest of softmax(scores)
};

// It has no backward. 2NVd FLOPs for a query, and as many for the mean.
Smoothed smooth(const SmoothingTable& table, const Scores& scores, SmoothingOutputs wanted = {.mean = true});

// int32 [N, 1]: the row of the table that is nearest to each row of `query`.
Tensor nearest_tokens(const SmoothingTable& table, const Tensor& query);

// y = ½|x|² for each row.
struct HalfNorms {
  static constexpr const char* kName = "half_norms";
  In x;
  Out y;
};

// The kernel allocates `packed`, or leaves it absent.
struct PackTable {
  static constexpr const char* kName = "pack_table";
  In values;
  Tensor* packed;
};

struct Smooth {
  static constexpr const char* kName = "smooth";
  TableParts<In> table;
  ScoreTerms<InOut> scores;     // the query has the type of `keys()`
  In query_half_norms;          // present with the query, unless the table is keyed
  Out mean, token, confidence;  // each optional

  DLM_HOST_DEVICE int64_t rows() const { return scores.mix ? scores.mix.rows : scores.query.rows; }
  DLM_HOST_DEVICE float mix(int64_t n, MixColumn column) const {
    return scores.mix ? scores.mix.row<float>(n)[column] : column == kMixWeight ? 1 : 0;
  }
  const In& keys() const { return table.keys ? table.keys : table.values; }  // what the query multiplies
  DLM_HOST_DEVICE int64_t slot(int64_t n) const { return scores.slots ? scores.slots.integer(n) : n; }
  DLM_HOST_DEVICE Stream stream(int64_t n) const {
    Stream own = scores.stream;
    if (scores.ids.cols == 3) own.step += scores.ids.integer(n, 2);
    return own;
  }
};

}  // namespace dlm
