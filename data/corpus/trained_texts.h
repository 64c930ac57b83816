#pragma once

#include "data/corpus/dataset.h"
#include "data/corpus/shard.h"

// What runs were trained on, as 64-bit hashes of tokens. A run and its descendants share a tokenizer.
namespace dlm {

// A document has a hash for its first 256 tokens, its first 512 and so on, and one for the whole. So a part
// of it is known even if its end was held out.
constexpr int64_t kHashedPiece = 256;
std::vector<uint64_t> prefix_hashes(std::span<const Token> text);

struct Overlap {
  std::vector<bool> rows;     // for each row of a split: it was trained on
  std::vector<bool> sources;  // for each of its `pairs`: that source was, with any target
  bool complete = true;       // else some run's texts are unknown, and more may have been
};

// The hashes lie in sorted blocks, which are searched where they are mapped. docs/data.md gives the bytes.
class TrainedTexts {
 public:
  using Write = std::function<void(std::string_view)>;

  static void write_hashes(std::span<const Shard> shards, SpecialTokens special, const Write& write);
  static void write_unknown(const Write& write);

  // Adds what `write_hashes` or `save` wrote. `name` is the place in messages.
  void add(MappedFile file, const std::string& name);
  void add_unknown() { complete_ = false; }
  void save(const std::string& path) const;

  bool empty() const { return blocks_.empty(); }
  bool complete() const { return complete_; }
  bool has_source(uint64_t source) const;
  bool has_row(uint64_t source, uint64_t target) const;  // a document's source is 0
  Overlap overlap(const Split& split) const;

 private:
  bool has(uint64_t key) const;

  std::vector<MappedFile> files_;
  std::vector<std::span<const uint64_t>> blocks_;
  bool complete_ = true;
};

}  // namespace dlm
