#pragma once

#include "data/corpus/dataset.h"
#include "engine/memory/parameters.h"
#include "ops/smooth/smooth.h"

// Ours. With these and model.shifted, a next-token model is a denoiser before any training.
namespace dlm {

// For clock.soft_input: a latent as the mean input embedding under its own posterior,
//   Σ_v softmax(query·Eᵀ + log unigram)_v·embeddings[v]
// It has no backward. Make it again whenever the embeddings change.
class SoftInput {
 public:
  SoftInput(const Tensor& embeddings, const Tensor& log_unigram);

  Tensor operator()(const Tensor& query, const Tensor& table) const;

 private:
  SmoothingTable embeddings_;
  Tensor log_unigram_, mix_;  // the mix has a row for each latent that is scored at a time
};

// Sets the parameters that a next-token model lacks, from its input embeddings and the corpus's unigram. E is
// the principal components of the embeddings' directions, and the mask is the mean embedding of a token.
void start_from_embeddings(Parameters& parameters, const Corpus& corpus);

}  // namespace dlm
