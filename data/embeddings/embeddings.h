#pragma once

#include <string>

#include "data/corpus/dataset.h"
#include "data/embeddings/matrix.h"
#include "data/embeddings/table.h"
#include "data/io/new_folder.h"
#include "data/readers/records.h"

namespace dlm {

// Tables on disk: our own, a Hugging Face model's, and word vectors as text.

// The table's name in a run's folder, and in one that dlm embed wrote.
constexpr const char* kTableFile = "embeddings.safetensors";

// Replaces `path` atomically. The file holds a format version and a checksum.
void save_table(const std::string& path, const EmbeddingTable& table);
EmbeddingTable load_table(const std::string& path, const Tokenizer& tokenizer);

struct Embeddings {
  Tokenizer tokenizer;
  EmbeddingTable table;
};

// `name` is a folder that holds kTableFile, a model's folder or name, or a GloVe text file.
Embeddings read_embeddings(const std::string& name, const Notice& notice);

// The recipe's [embeddings] table. `dlm recipes --keys` describes each key.
struct EmbeddingOptions {
  std::string table;  // none: learn one from the training split
  int width = 0;
  std::string standardise = "scalar";

  // Ours, for small models and for data that has no pretrained table.
  bool cut = false;
  std::string learner = "ppmi";
  double random_share = -1;
  std::string norms = "auto";
};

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

// A table that is made apart from any run, and the folder that holds it with its tokenizer.

constexpr int kLearnedWidth = 128;

// The table that `options` names, or else one that is learned from the data.
Embeddings make_embeddings(const DataOptions& data, const EmbeddingOptions& options, uint64_t seed,
                           const Notice& notice);

void write_table_folder(NewFolder& folder, const Embeddings& embeddings);

// Between a table's rows and the words that a reader knows them by.

// Its text, or a name in angle brackets if it has none.
std::string token_name(Token token, const Tokenizer& tokenizer);

// The row that spells `word`, preferably after a space, as a byte-level tokenizer has it within a sentence.
int64_t row_of(const std::string& word, const Embeddings& embeddings);

}  // namespace dlm
