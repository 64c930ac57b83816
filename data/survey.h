#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.h"
#include "data/stable_hash.h"

namespace dlm {

// A first pass over a corpus, in bounded memory. It chooses the validation split and the tokenizer's
// training text, both spread evenly over the corpus and both functions of its content alone.
class Survey {
 public:
  Survey(const DataOptions& options, bool keeps_sample);

  bool has_work() const { return keeps_sample_ || limit_ > 0; }
  void add(const Record& record);
  void finish();

  // After `finish`. Rows with one source, like equal documents, get one answer.
  bool holds_out(const Record& record) const;
  Tokenizer train_tokenizer(int vocabulary);

 private:
  struct Sampled {
    uint64_t rank, key;
    std::string text;
    bool operator<(const Sampled& other) const { return rank < other.rank; }
  };

  void sample(uint64_t key, std::string_view text);

  double share_;
  size_t limit_;
  bool keeps_sample_;
  std::set<uint64_t> held_;      // the lowest keys
  std::vector<Sampled> sample_;  // a heap of the lowest ranks
  size_t sample_bytes_ = 0;
  uint64_t texts_ = 0, rank_cutoff_ = UINT64_MAX;
};

}  // namespace dlm
