#pragma once

#include <cmath>

#include "data/io/json_line.h"
#include "engine/ranks/ranks.h"
#include "eval/score.h"
#include "models/model.h"

namespace dlm {

// Some rows' negative log-likelihood, or the bound on it, in nats for each scored token. Target tokens are
// scored, the end token included; prompts and the fill behind an end token are not counted.
struct Perplexity {
  Likelihood per_token;
  double draw_error = 0;      // of per_token.total() for these very rows: what another seed would change
  double standard_error = 0;  // the same if the rows too were drawn again, and so never less
  int64_t rows = 0, tokens = 0;
  int64_t draws = 0;             // of each row's noise
  std::vector<double> row_nats;  // each row's mean over those

  double value() const { return std::exp(per_token.total()); }
};

// A bound is a mean over draws of noise. They go on until its error is within either limit.
struct Drawing {
  uint64_t seed = 0;
  int batch = 32;
  int64_t least = 1;  // over all the rows; with an error, unless their nats are many
  double error_share = INFINITY, error_nats = 0;
  uint32_t first_number = 0;  // names the noise
};
constexpr int64_t kMostDraws = 1 << 16;  // for each row

// The ranks take whole batches in turn, and each gets the result that it would get alone.
Perplexity measure_rows(const Model& model, const Corpus& corpus, std::span<const int64_t> rows,
                        const Drawing& drawing, Ranks& ranks);

bool predicts_next_token(const Model& model);
// A jointly trained model's exact likelihood, from left to right. Any other model has none.
std::optional<Perplexity> measure_next_token(const Model& model, const Corpus& corpus,
                                             std::span<const int64_t> rows, int batch, Ranks& ranks);

// At most `most` of them, evenly spaced.
std::vector<int64_t> spaced_rows(const Corpus& corpus, int64_t most);

// Over spaced rows, with a fixed number of draws.
Perplexity measure_perplexity(const Model& model, const Corpus& corpus, int64_t most_rows, int batch,
                              uint64_t seed, Ranks& ranks = Ranks::alone(), int64_t least_draws = 1);

// The likelihood of a split, as a whole or record by record.

struct LikelihoodOptions {
  uint64_t seed = 0;
  int batch = 32;
  std::optional<double> error;  // the draws', as a share of the nats
  bool prefers_exact = false;   // `score_each` draws no bound if the model also predicts the next token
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
  bool is_bound = false;
};

// Hands over the texts of the first `records` records, in order. A text's result depends on no other text.
void score_each(const Model& model, const Tokenizer& tokenizer, const Split& split, int64_t records,
                const LikelihoodOptions& options, const std::function<void(const ScoredText&)>& take,
                Ranks& ranks);

}  // namespace dlm
