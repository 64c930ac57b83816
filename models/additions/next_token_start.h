#pragma once

#include "data/corpus/dataset.h"
#include "data/embeddings/matrix.h"
#include "engine/memory/parameters.h"
#include "ops/smooth/smooth.h"

// Ours. With these and model.shifted, a next-token model is a denoiser before any training.
namespace dlm {

// For clock.soft_input: a latent as the mean input embedding under its own posterior,
//   Σ_v softmax((query + feedback·previous)·Eᵀ + log unigram)_v·embeddings[v]
// with the query of `latent_inputs`. The previous estimate, if there is one, brings in what the context says.
// It has no backward. Make it again whenever the embeddings or E change.
class SoftInput {
 public:
  SoftInput(const Tensor& embeddings, const Tensor& table, const Tensor& log_unigram, double feedback)
      : embeddings_(keyed_table(embeddings, table, log_unigram)), feedback_(static_cast<float>(feedback)) {}

  Tensor operator()(const Tensor& z, const Tensor& gamma, const Tensor& previous = {},
                    float prior_weight = 1) const;
  bool feeds_back() const { return feedback_ > 0; }

 private:
  SmoothingTable embeddings_;
  float feedback_;
};

// Counts the soft input's unigram, if the model has one.
void start_from_unigram(Parameters& parameters, const Corpus& corpus);

// The first values of a parameter that a next-token model lacks, from its input embeddings and the corpus's
// unigram. E is the principal components of the embeddings' directions, and the mask is the mean embedding of
// a token. Empty for any other parameter.
std::vector<float> start_from_embeddings(const Parameters::Entry& entry, const Corpus& corpus,
                                         const std::function<Matrix()>& embeddings);

}  // namespace dlm
