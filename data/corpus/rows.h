#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/corpus/dataset.h"
#include "data/corpus/shard.h"

namespace dlm {

// Where a row's scored tokens come from. An item is a pair or a document.
struct Passage {
  int64_t row, item;
  const Shard* shard;
  int64_t text;   // the item's first
  int64_t first;  // of a document's tokens
};

// Rows that are cut from shards when they are asked for: nothing is copied.
class Rows : public Corpus {
 public:
  using Visit = std::function<void(const Passage&)>;

  int64_t items() const { return items_; }
  const Cuts& cuts() const { return cuts_; }
  void report(const std::string& name, const Notice& notice) const;
  // In order. A packed row has a passage for each of its documents.
  virtual void visit(const Visit& take) const = 0;

 protected:
  int64_t items_ = 0;
  Cuts cuts_;
};

// Of `options.context` tokens or fewer. Packed rows for training are all full.
std::shared_ptr<const Rows> rows_of(std::vector<Shard> shards, const Tokenizer& tokenizer,
                                    const DataOptions& options, bool for_training);

// Raises the context, up to `most_context`, and any target length, until they hold 99% of these pairs.
void fit_lengths(std::span<const Shard> shards, int most_context, DataOptions& options);

// The most tokens kept of a source whose target is still to be generated.
int64_t longest_source(const DataOptions& options);

}  // namespace dlm
