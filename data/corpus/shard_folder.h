#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "data/corpus/dataset.h"
#include "data/corpus/shard.h"

// A tokenised corpus on disk: shards.json, tokenizer.json, the shards, and the held-out pairs as text.
namespace dlm {

constexpr const char* kShardManifest = "shards.json";

struct ShardFolder {
  Tokenizer tokenizer;
  bool pairs = false;
  std::vector<Shard> train, valid;
  std::vector<Record> valid_pairs;
};

bool is_shard_folder(const std::string& path);
bool shards_hold_pairs(const std::string& folder);
ShardFolder open_shard_folder(const std::string& folder);

struct ShardProgress {
  bool tokenising = false;  // else surveying
  int64_t records = 0, tokens = 0;
  int64_t total_records = 0;  // 0 while unknown
};

struct ShardSummary {
  int64_t train_items = 0, train_tokens = 0, valid_items = 0, valid_tokens = 0;  // items: pairs or documents
  int64_t shards = 0;
  int vocabulary = 0;
};

// Streams `options.files` into a new or empty folder. Training from it gives the rows that the files would.
ShardSummary write_shard_folder(const DataOptions& options, const std::string& folder, const Notice& notice,
                                const std::function<void(const ShardProgress&)>& progress);

}  // namespace dlm
