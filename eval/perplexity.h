#pragma once

#include <cmath>

#include "engine/ranks.h"
#include "models/model.h"

namespace dlm {

// A corpus's negative log-likelihood, or the bound on it, in nats for each scored token. Target tokens are
// scored, the end token included; prompts and the fill behind an end token are not counted.
struct Perplexity {
  Likelihood per_token;
  double standard_error = 0;  // of per_token.total(), across rows
  int64_t rows = 0, tokens = 0;

  double value() const { return std::exp(per_token.total()); }
};

// Over at most `most_rows` rows, evenly spaced through the corpus. The ranks take whole batches in turn,
// and each gets the result that it would get alone.
Perplexity measure_perplexity(const Model& model, const Corpus& corpus, int64_t most_rows, int batch,
                              uint64_t seed, Ranks& ranks = Ranks::alone());

// The length of those rows' targets as text, which is the denominator of bits per byte.
int64_t scored_bytes(const Corpus& corpus, int64_t rows, const Tokenizer& tokenizer);

}  // namespace dlm
