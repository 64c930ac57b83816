#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/files.h"
#include "data/tokenizer.h"

// A shard is a run of tokens and an index of where each text ends. docs/data.md gives the bytes.
// A document is stored as: begin, text, end, less the begin where that is the same token as the end.
// A pair is two texts: its source, then its target, both bare.
namespace dlm {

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
  // Reads every byte.
  bool matches_checksum() const;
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

}  // namespace dlm
