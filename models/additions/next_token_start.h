#pragma once

#include "data/corpus/dataset.h"
#include "engine/memory/parameters.h"
#include "ops/smooth/smooth.h"

// Ours. With these and model.shifted, a next-token model is a denoiser before any training.
namespace dlm {

// For clock.soft_input: a latent as the mean input embedding under its own posterior,
//   Σ_v softmax(query·Eᵀ + log unigram)_v·embeddings[v]
// with the query of `latent_inputs`. It has no backward. Make it again whenever the embeddings or E change.
class SoftInput {
 public:
  SoftInput(const Tensor& embeddings, const Tensor& table, const Tensor& log_unigram)
      : embeddings_(keyed_table(embeddings, table, log_unigram)) {}

  Tensor operator()(const Tensor& z, const Tensor& gamma, float prior_weight = 1) const;

 private:
  SmoothingTable embeddings_;
};

// Sets the parameters that a next-token model lacks, from its input embeddings and the corpus's unigram. E is
// the principal components of the embeddings' directions, and the mask is the mean embedding of a token.
void start_from_embeddings(Parameters& parameters, const Corpus& corpus);

}  // namespace dlm
