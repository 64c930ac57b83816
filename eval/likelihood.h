#pragma once

#include "data/json_line.h"
#include "eval/perplexity.h"
#include "eval/score.h"

// The likelihood of a split, as a whole or record by record.
namespace dlm {

struct LikelihoodOptions {
  uint64_t seed = 0;
  int batch = 32;
  std::optional<double> error;  // the draws', as a share of the nats
};

// Over these rows of the split: perplexity and bits per byte, or the loss of a method that has no likelihood.
// What they were worked out from is added to `fields`.
std::vector<Score> likelihood_scores(const Model& model, const Tokenizer& tokenizer, const Split& split,
                                     std::span<const int64_t> rows, const LikelihoodOptions& options,
                                     JsonLine& fields, Ranks& ranks);

// One target of a record, which a long document's rows share.
struct ScoredText {
  int64_t record = -1, target = 0, first_row = 0;
  std::string text;  // as its tokens spell it
  int64_t tokens = 0;
  double nats = 0, error = 0;  // for each token
  int64_t draws = 0;
  std::optional<double> next_token_nats;
};

// Hands over the texts of the first `records` records, in order. A text's result depends on no other text.
void score_each(const Model& model, const Tokenizer& tokenizer, const Split& split, int64_t records,
                const LikelihoodOptions& options, const std::function<void(const ScoredText&)>& take,
                Ranks& ranks);

}  // namespace dlm
