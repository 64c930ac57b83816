#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/io/files.h"
#include "data/readers/records.h"
#include "data/tokenizer/tokenizer.h"

namespace dlm {

// A shard is a run of tokens and an index of where each text ends. docs/data.md gives the bytes.
// A document is stored as: begin, text, end, less the begin where that is the same token as the end.
// A pair is two texts: its source, then its target, both bare.

// A validated view of a shard. Opening one reads its index and none of its tokens.
class Shard {
 public:
  // `name` is the place in messages. Any bytes are safe to give.
  Shard(MappedFile file, std::string name, bool is_on_disk = false);

  const std::string& name() const { return name_; }
  bool holds_pairs() const { return pairs_; }
  int64_t vocabulary() const { return vocabulary_; }
  int64_t texts() const { return texts_; }
  int64_t tokens() const { return tokens_; }
  int64_t bytes() const { return std::ssize(file_.bytes); }
  uint32_t checksum() const { return checksum_; }

  int64_t start(int64_t text) const;  // start(texts()) is tokens()
  int64_t length(int64_t text) const { return start(text + 1) - start(text); }
  // Appends `count` tokens from position `first`, and refuses any outside the vocabulary.
  void read(int64_t first, int64_t count, std::vector<Token>& into) const;
  // A text's tokens, less those that frame a document.
  std::vector<Token> bare_text(int64_t text, SpecialTokens special) const;

  // Lets the system take back the pages that have been read. A pass over the shard calls it every
  // `kPassBytes`.
  void release() const;
  static constexpr size_t kPassBytes = size_t{8} << 20;
  // These read every byte.
  bool matches_checksum() const;
  void save(const std::string& path) const;
  [[noreturn]] void fail(std::string_view cause) const;

 private:
  MappedFile file_;
  std::string name_;
  const char* index_ = nullptr;
  int64_t vocabulary_ = 0, texts_ = 0, tokens_ = 0;
  uint32_t checksum_ = 0;
  bool is_on_disk_, pairs_ = false;
};

// Throws unless each matches its checksum.
void verify(std::span<const Shard> shards);

// Streams one shard into `write`, holding only its index.
class ShardWriter {
 public:
  ShardWriter(int vocabulary, bool pairs, std::function<void(std::string_view)> write);

  void add(std::span<const Token> text);
  void finish();

  int64_t texts() const { return static_cast<int64_t>(ends_.size()); }
  int64_t tokens() const { return ends_.empty() ? 0 : ends_.back(); }

 private:
  void flush();

  int vocabulary_;
  std::function<void(std::string_view)> write_;
  std::string pending_;
  std::vector<int64_t> ends_;
  uint32_t checksum_ = 0;
};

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
