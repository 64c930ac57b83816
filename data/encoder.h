#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/records.h"
#include "data/shard.h"
#include "data/spool.h"

namespace dlm {

// Tokenises records into shards on all threads, a batch at a time and in order. Each target of a record
// gives a pair or a document.
class Encoder {
 public:
  // Shards go to `stem`-00000.shard and so on, or to a Spool when `stem` is empty.
  Encoder(Tokenizer tokenizer, bool pairs, std::string stem = "");
  Encoder(const Encoder&) = delete;
  Encoder& operator=(const Encoder&) = delete;

  void add(Record record);
  // A pair or a document, before any record is added.
  void add_encoded(std::span<const Token> source, std::vector<Token> target);
  // Returns the shards that have no file.
  std::vector<Shard> finish();

  int64_t tokens() const { return tokens_; }
  int64_t items() const { return items_; }  // pairs or documents
  const std::vector<std::string>& files() const { return files_; }

 private:
  void encode_batch();
  ShardWriter& writer();
  void close_shard();

  Tokenizer tokenizer_;
  bool pairs_;
  std::string stem_;
  std::vector<Record> batch_;
  size_t batch_bytes_ = 0;
  int64_t tokens_ = 0, items_ = 0;

  std::optional<ShardWriter> writer_;
  std::unique_ptr<AtomicFile> file_;
  Spool spool_;
  std::vector<std::string> files_;
  std::vector<Shard> shards_;
};

}  // namespace dlm
