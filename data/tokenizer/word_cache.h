#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "data/tokenizer/pair_table.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer.h"

namespace dlm::tokenizer {

// The tokens of short words and stretches that one thread has met. Most of a text is found here, with one
// look at one cache line. An entry holds the word of its hash that was met last.
class WordCache {
 public:
  static constexpr size_t kMostTokens = 4;  // a hit writes this many, whatever its length
  static constexpr size_t kPadding = 16;    // this many bytes after a word must be readable

  // The calling thread's cache, emptied if it last served another owner.
  static WordCache& of_this_thread(uint64_t owner) {
    thread_local WordCache cache;
    if (std::exchange(cache.owner_, owner) != owner) cache.entries_.assign(size_t{1} << kBits, Entry{});
    return cache;
  }

  // `encode_word` answers for words that are not here. All entries are asked for before the first is read, so
  // the waits for memory overlap.
  template <class Encode>
  Token* encode(std::span<const std::string_view> words, Token* out, const Encode& encode_word) {
    for (const std::string_view word : words) __builtin_prefetch(&entry_of(key_of(word)));
    for (const std::string_view word : words) {
      const Key key = key_of(word);
      Entry& entry = entry_of(key);
      if (entry.key == key) {
        std::memcpy(out, entry.tokens.data(), sizeof entry.tokens);
        out += kMostTokens + std::min(entry.tokens.back(), 0);
        continue;
      }
      Token* start = std::exchange(out, encode_word(word, out));
      if (key == kTooLong || out - start > std::ssize(entry.tokens)) continue;
      entry.key = key;
      entry.tokens.back() = static_cast<Token>(out - start - std::ssize(entry.tokens));
      std::copy(start, out, entry.tokens.begin());
    }
    return out;
  }

 private:
  using Key = __uint128_t;  // the word's bytes, then zeros, and its size in the last byte
  static constexpr Key kTooLong = ~Key{};
  static constexpr int kBits = 16;

  struct alignas(32) Entry {
    Key key;
    std::array<Token, kMostTokens> tokens;  // if there are fewer, the last is their number minus kMostTokens
  };

  static Key key_of(std::string_view word) {
    static_assert(std::endian::native == std::endian::little, "the first byte must be the lowest");
    if (word.size() >= sizeof(Key)) return kTooLong;
    Key bytes;
    std::memcpy(&bytes, word.data(), sizeof bytes);
    return (bytes & ~(kTooLong << 8 * word.size())) | Key{word.size()} << 120;
  }

  Entry& entry_of(Key key) {
    constexpr uint64_t kSpread = 0xff51afd7ed558ccd;  // any large odd number
    return entries_[static_cast<uint64_t>(key + (key >> 64) * kSpread) * kGoldenRatio >> (64 - kBits)];
  }

  uint64_t owner_ = 0;
  std::vector<Entry> entries_;
};

}  // namespace dlm::tokenizer
