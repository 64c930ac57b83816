#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/embeddings/table.h"
#include "data/readers/records.h"
#include "data/tokenizer/tokenizer.h"

namespace dlm {

// The first `prompt` tokens of a row are context and the `target` tokens after them are scored.
// A pair is: begin, source, separator | target, end, and a target that is cut has no end. A document is:
// begin | text, end; one that is longer than the context goes on in further rows, each prompted by the token
// before it.
struct RowShape {
  int prompt = 0, target = 0;  // both at least 1
  bool closed = false;         // the text ends with this row's last token, and nothing follows
};

struct Example {
  RowShape shape;
  std::vector<Token> tokens;
};

// Tokenised rows with random access.
class Corpus {
 public:
  virtual ~Corpus() = default;
  virtual int64_t size() const = 0;
  virtual RowShape shape(int64_t row) const = 0;
  virtual Example at(int64_t row) const = 0;
};

// The [data] table of a recipe.
struct DataOptions {
  std::vector<std::string> files;  // none: the built-in task
  std::vector<std::string> valid;  // none: a share of `files` is kept out of training
  bool built_in = true;            // false: no files mean no data
  ReadOptions read;
  std::string tokenizer;  // none: train one of `vocabulary` tokens on the training split
  int vocabulary = 2048;
  int context = 256;      // the most tokens in a row
  int source_length = 0;  // the most tokens kept of a source; 0: whatever the context leaves
  int target_length = 0;
  bool pack = false;       // plain text: join the documents and cut rows of exactly `context` tokens
  bool drop_long = false;  // leave out the pairs and documents that would be cut
  bool both_ways = false;  // pairs: also train on each with its sides swapped
  double valid_share = 0.05;
  int valid_limit = 1000;  // the most sources or documents kept out

  bool is_built_in() const { return files.empty() && built_in; }
};

// What the lengths took from a split.
struct Cuts {
  int64_t sources = 0, targets = 0;  // the pairs in which that side lost its end
  int64_t dropped = 0;               // pairs or documents that have no row
  int64_t dropped_tokens = 0;        // lost in any of these ways
  int64_t unknown_tokens = 0;  // of a held-out split: those that stand for text the tokenizer cannot spell
};

// A text that a row holds or is a part of, as TrainedTexts knows it.
struct RowText {
  int64_t row;
  uint64_t source, target;
};

struct Split {
  std::shared_ptr<const Corpus> rows;
  std::vector<Record> pairs;  // held-out pairs as text; in validation, one record for each distinct source
  std::string hash;           // of the text, whatever the tokenizer, the lengths and the files' names
  Cuts cuts;
  int64_t records = 0;                 // `pairs`, or documents
  std::vector<int64_t> record_of_row;  // a packed row's is its first document
  std::vector<RowText> texts;
  std::vector<uint64_t> source_hashes;  // of `pairs`
};

struct Dataset {
  Tokenizer tokenizer;
  std::shared_ptr<const Corpus> train;
  Split valid;
  bool conditional = false;
  std::string fingerprint;                           // changes when the training rows do
  std::shared_ptr<const EmbeddingTable> embeddings;  // set by whoever needs one
  Cuts cuts;                                         // of the training split
};

// `tokenizer`, when given, stands in for the one that `options` names or would train.
Dataset load_dataset(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                     const Notice& notice);

// `options.files` as an evaluation split, in file order. With no files: the built-in task's test problems. Of
// files that are named as splits: the test split, or else validation. Of a shard folder: its held-out part.
Split load_split(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice);

// Throws if the tokenizer, or a table if there is one, cannot spell much of the text. `name` is its place.
void expect_known(const Corpus& rows, const Tokenizer& tokenizer, const EmbeddingTable* table,
                  const std::string& name);

// The tokens that generation continues: a row's prompt for a conditional model, else begin and `text`.
std::vector<Token> encode_prompt(const std::string& text, bool conditional, const DataOptions& options,
                                 const Tokenizer& tokenizer, const Notice& notice);

}  // namespace dlm
