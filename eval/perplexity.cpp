#include "eval/perplexity.h"

#include <algorithm>

namespace dlm {
namespace {

struct ScoredRow {
  Likelihood nats;
  int64_t tokens;
};

Example spaced_row(const Corpus& corpus, int64_t rows, int64_t i) {
  return corpus.at(corpus.size() / rows * i + corpus.size() % rows * i / rows);
}

// Rows `first` to `end` of `rows` evenly spaced ones.
std::vector<ScoredRow> score(const Model& model, const Corpus& corpus, int64_t rows, int64_t first,
                             int64_t end, uint64_t seed) {
  if (first >= end) return {};
  std::vector<NumberedExample> examples;
  for (int64_t i = first; i < end; ++i)
    examples.push_back({spaced_row(corpus, rows, i), static_cast<int32_t>(i)});
  std::vector<ScoredRow> scored;
  for (const Likelihood& nats : model.likelihoods(examples, seed))
    scored.push_back({nats, examples[scored.size()].shape.target});
  return scored;
}

}  // namespace

Perplexity measure_perplexity(const Model& model, const Corpus& corpus, int64_t most_rows, int batch,
                              uint64_t seed, Ranks& ranks) {
  Perplexity result{.rows = std::min({most_rows, corpus.size(), int64_t{INT32_MAX}})};
  std::vector<ScoredRow> scored;
  while (std::ssize(scored) < result.rows) {
    const int64_t first = std::ssize(scored) + int64_t{batch} * ranks.rank(),
                  end = std::min(first + batch, result.rows);
    for (const std::vector<ScoredRow>& part :
         ranks.gather_lists(score(model, corpus, result.rows, first, end, seed)))
      scored.insert(scored.end(), part.begin(), part.end());
  }
  Likelihood sum;
  for (const auto& [nats, count] : scored) {
    sum = {sum.prior + nats.prior, sum.reconstruction + nats.reconstruction, sum.diffusion + nats.diffusion};
    result.tokens += count;
  }
  const auto tokens = static_cast<double>(result.tokens);
  result.per_token = {sum.prior / tokens, sum.reconstruction / tokens, sum.diffusion / tokens};
  // The delta method, for a ratio of two sums.
  double squares = 0;
  for (const auto& [nats, count] : scored)
    squares += std::pow(nats.total() - result.per_token.total() * count, 2);
  result.standard_error = std::sqrt(squares * result.rows / std::max<int64_t>(1, result.rows - 1)) / tokens;
  return result;
}

int64_t scored_bytes(const Corpus& corpus, int64_t rows, const Tokenizer& tokenizer) {
  int64_t bytes = 0;
  for (int64_t i = 0; i < rows; ++i) {
    const Example example = spaced_row(corpus, rows, i);
    bytes += std::ssize(tokenizer.decode(std::span(example.tokens).subspan(example.shape.prompt)));
  }
  return bytes;
}

}  // namespace dlm
