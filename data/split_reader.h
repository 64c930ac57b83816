#pragma once

#include "data/data_files.h"
#include "data/spool.h"
#include "data/survey.h"

namespace dlm {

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
