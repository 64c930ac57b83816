#pragma once

#include "data/dataset.h"
#include "data/embeddings/files.h"
#include "data/embeddings/options.h"

namespace dlm {

// Cuts a table to the tokens of `corpus`, reduces its width, mixes in random rows, equalises the norms and
// standardises, each as `options` asks. There need be no corpus unless it is to be cut.
EmbeddingTable prepare_table(Embeddings source, const Corpus* corpus, const EmbeddingOptions& options,
                             uint64_t seed);

// The table that `options` names, if it does. Its tokenizer is then the data's.
std::optional<Embeddings> named_table(const DataOptions& data, const EmbeddingOptions& options,
                                      const Notice& notice);

// The `named` table, prepared for the training split, or else one that is learned from it, of `learned_width`
// unless `options` has a width.
EmbeddingTable table_for(const Dataset& dataset, std::optional<Embeddings> named, EmbeddingOptions options,
                         int learned_width, uint64_t seed);

// The squared distances from some rows to their nearest others, as shares of the mean squared distance
// between two rows. Decoding by the nearest embedding confuses rows that have collapsed onto another.
struct Separation {
  static constexpr double kCollapsed = 0.02, kTolerated = 0.01;  // a distance, and a share of the rows
  double least = 0, median = 0, collapsed_share = 0;
};

// Whether all rows have about one length, as those of a learned table do.
bool has_equal_norms(const EmbeddingTable& table);

// Warns if many rows have collapsed.
Separation check_separation(const EmbeddingTable& table, const Tokenizer& tokenizer, const Notice& notice);

struct Neighbour {
  Token token;
  double cosine, squared_distance;
};

// The `count` other rows with the greatest cosine to row `row`, from the greatest down.
std::vector<Neighbour> neighbours_of(const EmbeddingTable& table, int64_t row, int64_t count);

}  // namespace dlm
