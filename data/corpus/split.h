#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "data/corpus/trained_texts.h"
#include "data/io/files.h"
#include "data/readers/records.h"

namespace dlm {

// A first pass over a corpus, in bounded memory. It chooses the validation split and the tokenizer's
// training text, both spread evenly over the corpus and both functions of its content alone.
class Survey {
 public:
  using Take = std::function<void(Record)>;

  // Nothing is held out that is among the `inherited` texts, which come with a tokenizer. With no tokenizer,
  // a sample is kept to train one.
  Survey(const DataOptions& options, bool holds_out, std::optional<Tokenizer> tokenizer,
         const TrainedTexts& inherited);

  bool has_work() const { return !tokenizer_ || limit_ > 0; }
  void add(const Record& record);
  // Makes the choices, and returns the tokenizer.
  Tokenizer finish();

  // After `finish`. Hands a record to one side, or the two parts of a long document to both.
  void divide(Record record, const Take& train, const Take& valid) const;

 private:
  // The records that have one key: a source's, or equal ones.
  struct Group {
    int64_t bytes = 0, rows = 0;
    bool is_seen = false, has_unseen_end = false;
  };
  using Groups = std::map<uint64_t, Group>;  // those with the lowest keys

  struct Sampled {
    uint64_t rank, key, pair_key;
    size_t head;  // its bytes before the place where its document would be cut
    std::string text;
    bool operator<(const Sampled& other) const { return rank < other.rank; }
  };

  void count(Groups& groups, uint64_t key, const Record& record, bool whole_source);
  void sample(Sampled piece, std::string_view text);
  size_t head_size(const Record& record) const;
  double hold_whole(const Groups& groups, double budget);
  void choose();

  double share_;
  size_t limit_;
  int vocabulary_;
  std::optional<Tokenizer> tokenizer_;
  const TrainedTexts& inherited_;

  double bytes_ = 0;
  Groups sources_, pairs_;
  std::set<uint64_t> held_, cut_;

  std::vector<Sampled> sample_;  // a heap of the lowest ranks
  size_t sample_bytes_ = 0;
  uint64_t texts_ = 0, rank_cutoff_ = UINT64_MAX;
};

// Reads `options.files` as a training and a validation split, in bounded memory. Unless the split and the
// tokenizer are both given, a first pass chooses them. A pipe is kept in a Spool for the second.
class SplitReader {
 public:
  // `on_record` is called for each record of the first pass.
  SplitReader(
      const DataOptions& options, const std::optional<Tokenizer>& tokenizer, const TrainedTexts& inherited,
      const Notice& notice, const std::function<void()>& on_record = [] {});

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // Whether validation is the files that are named so. If the options name some, it is not read here.
  bool has_valid_files() const { return !files_.valid.empty(); }
  void read(const Survey::Take& train, const Survey::Take& valid);

 private:
  ReadOptions options_;
  Notice notice_;
  TrainingFiles files_;
  Survey survey_;
  Spool piped_;
  Tokenizer tokenizer_;
};

}  // namespace dlm
