#pragma once

#include "data/dataset.h"
#include "data/embeddings/matrix.h"
#include "data/embeddings/options.h"

namespace dlm {

struct LearnedVectors {
  Matrix vectors;               // a row for each token of the vocabulary; zero for one that was never seen
  std::vector<int64_t> counts;  // of each token, in the rows that were read
};

// Learns from how often tokens stand near each other. Of a large corpus it reads a random part, which bounds
// time and memory. The bits follow from the arguments alone.
LearnedVectors learn_vectors(const Corpus& corpus, int vocabulary, const EmbeddingOptions& options,
                             uint64_t seed);

// What each part of making a table draws its random numbers from.
enum EmbeddingSite : uint32_t { kCorpusOrder, kFirstVectors, kPairOrder, kRandomPart, kAddedRows };

}  // namespace dlm
