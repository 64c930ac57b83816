#pragma once

#include "data/corpus/trained_texts.h"

// Data that has been read, split and encoded, and is still to be cut into rows.
namespace dlm {

struct HeldOut {
  std::vector<Shard> shards;
  std::vector<Record> pairs;  // as text, in the shards' order
  uint64_t hash = 0;          // of the documents' text
};

struct Tokenised {
  Tokenizer tokenizer;
  std::vector<Shard> train;
  HeldOut valid;
  bool has_valid_files = false;  // of its own, where a share would otherwise be held out
  size_t named_shards = 0;       // so many of `train`, which come first, are a shard folder's
};

// Whether `options.files` give pairs, and not documents.
bool holds_pairs(const DataOptions& options);

// `tokenizer`, when given, stands in for the one that `options` names or would train. Unless validation has
// its own files, it holds none of the `inherited` texts.
Tokenised tokenise(const DataOptions& options, const std::optional<Tokenizer>& tokenizer,
                   const TrainedTexts& inherited, const Notice& notice);

// For data.both_ways. A swapped pair is left out if validation asks for its source.
void add_swapped_pairs(Tokenised& data);

HeldOut tokenise_records(std::vector<Record> records, const Tokenizer& tokenizer);
// `options.valid` alone.
HeldOut tokenise_validation(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice);
// `options.files` as test data. With no files: the built-in task's test problems.
HeldOut tokenise_test(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice);

// The last step, in dataset.cpp.
std::string fingerprint_of(const Tokenised& data, const DataOptions& options);
Dataset cut_into_rows(Tokenised data, const DataOptions& options, const Notice& notice);
Split validation_rows(HeldOut valid, const DataOptions& options, const Tokenizer& tokenizer,
                      const Notice& notice);

}  // namespace dlm
