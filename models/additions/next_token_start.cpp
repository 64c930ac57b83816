#include "models/additions/next_token_start.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/tape.h"
#include "ops/copy/copy.h"
#include "ops/latent/latent.h"

namespace dlm {
namespace {

constexpr const char* kUnigram = "unigram.bias";

// Counted on rows from all over the corpus. An unseen token counts as a tenth.
std::vector<float> unigram_of(const Corpus& corpus, int64_t vocabulary) {
  constexpr int64_t kMostRows = 1 << 16;
  std::vector<double> counts(vocabulary, 0.1);
  for (int64_t row = 0; row < corpus.size(); row += ceil_div(corpus.size(), kMostRows)) {
    const Example example = corpus.at(row);
    for (const Token token : std::span(example.tokens).subspan(example.shape.prompt)) ++counts[token];
  }
  const double total = std::accumulate(counts.begin(), counts.end(), 0.0);
  for (double& count : counts) count /= total;
  return {counts.begin(), counts.end()};
}

std::vector<float> mean_row(const Matrix& x, const std::vector<float>& weights) {
  std::vector<float> mean(x.cols);
  for (int64_t r = 0; r < x.rows; ++r) add_scaled(mean, weights[r], x.row(r));
  return mean;
}

Matrix latent_table(Matrix embeddings, int64_t width) {
  const std::vector<float> centre =
      mean_row(embeddings, std::vector<float>(embeddings.rows, 1.0 / embeddings.rows));
  for (int64_t r = 0; r < embeddings.rows; ++r) {
    add_scaled(embeddings.row(r), -1, centre);
    set_norm(embeddings.row(r), 1);
  }
  Matrix table = dot_products(embeddings.view(), principal_axes(embeddings, width).view());
  for (int64_t r = 0; r < table.rows; ++r) set_norm(table.row(r), 1);
  return table;
}

}  // namespace

Tensor SoftInput::operator()(const Tensor& z, const Tensor& gamma, const Tensor& previous,
                             float prior_weight) const {
  const Tape pause(Tape::kPause);
  Tensor query = latent_inputs(z, gamma, 2, prior_weight, DType::kF32).query;
  if (previous && feeds_back()) query = sum_of(query, cast(previous, DType::kF32, feedback_));
  return smooth(embeddings_, {.query = query}).mean;
}

void start_from_unigram(Parameters& parameters, const Corpus& corpus) {
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.name == kUnigram) parameters.set(entry, start_from_embeddings(entry, corpus, nullptr));
  }
}

std::vector<float> start_from_embeddings(const Parameters::Entry& entry, const Corpus& corpus,
                                         const std::function<Matrix()>& embeddings) {
  if (entry.name == "table") return latent_table(embeddings(), entry.cols).values;
  if (entry.name == "mask.bias") {
    const Matrix input = embeddings();
    return mean_row(input, unigram_of(corpus, input.rows));
  }
  if (entry.name != kUnigram) return {};
  std::vector<float> shares = unigram_of(corpus, entry.cols);
  for (float& share : shares) share = std::log(share);
  return shares;
}

}  // namespace dlm
