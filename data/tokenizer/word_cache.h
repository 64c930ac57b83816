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
// look at one cache line. A line holds the two words of its hash that were met last.
class WordCache {
 public:
  static constexpr size_t kMostTokens = 4;  // a hit writes this many, whatever its length
  static constexpr size_t kPadding = 16;    // this many bytes after a word must be readable

  // The calling thread's cache, emptied if it last served another owner.
  static WordCache& of_this_thread(uint64_t owner) {
    thread_local WordCache cache;
    if (std::exchange(cache.owner_, owner) != owner) cache.lines_.assign(size_t{1} << kBits, Line{});
    return cache;
  }

  // `encode_word` answers for words that are not here. All lines are asked for before the first is read, so
  // the waits for memory overlap.
  template <class Encode>
  Token* encode(std::span<const std::string_view> words, Token* out, const Encode& encode_word) {
    Key keys[kMostStretches];
    Line* lines[kMostStretches];
    for (size_t i = 0; i < words.size(); ++i) {
      keys[i] = key_of(words[i]);
      lines[i] = &lines_[(keys[i].low + keys[i].high * kSpread) * kGoldenRatio >> (64 - kBits)];
      __builtin_prefetch(lines[i]);
    }
    for (size_t i = 0; i < words.size(); ++i) {
      Line& line = *lines[i];
      out = line.newer.key == keys[i] ? line.newer.write(out) : encode_rare(words[i], line, out, encode_word);
    }
    return out;
  }

 private:
  static constexpr int kBits = 15;
  static constexpr uint64_t kSpread = 0xff51afd7ed558ccd;  // any large odd number
  static constexpr size_t kLongestWord = 15;

  // The word's bytes, then zeros, and its size in the last byte. Longer words get a key that is never stored.
  struct Key {
    uint64_t low, high;
    bool operator==(const Key& other) const { return ((low ^ other.low) | (high ^ other.high)) == 0; }
  };

  struct Entry {
    Key key;
    std::array<Token, kMostTokens> tokens;  // if there are fewer, the last is their number minus kMostTokens

    Token* write(Token* out) const {
      std::memcpy(out, tokens.data(), sizeof tokens);
      return out + kMostTokens + std::min(tokens.back(), 0);
    }
  };

  struct alignas(64) Line {
    Entry newer, older;
  };

  static constexpr std::array<Key, kLongestWord + 2> kMasks = [] {
    std::array<Key, kLongestWord + 2> masks{};
    for (size_t size = 1; size <= kLongestWord; ++size) {
      masks[size] = masks[size - 1];
      (size <= 8 ? masks[size].low : masks[size].high) |= uint64_t{0xff} << (size - 1) % 8 * 8;
    }
    return masks;
  }();

  static Key key_of(std::string_view word) {
    const uint64_t size = std::min(word.size(), kLongestWord + 1);
    const Key& mask = kMasks[size];
    static_assert(std::endian::native == std::endian::little, "the first byte must be the lowest");
    Key bytes;
    std::memcpy(&bytes, word.data(), sizeof bytes);
    return {bytes.low & mask.low, (bytes.high & mask.high) | size << 56};
  }

  // Kept out of line, so that the loop over common words stays small.
  template <class Encode>
  [[gnu::noinline]] static Token* encode_rare(std::string_view word, Line& line, Token* out,
                                              const Encode& encode_word) {
    Entry entry{key_of(word), {}};
    if (line.older.key == entry.key) {
      std::swap(line.newer, line.older);
      return line.newer.write(out);
    }
    Token* end = encode_word(word, out);
    const auto spare = static_cast<ptrdiff_t>(kMostTokens) - (end - out);
    if (word.size() <= kLongestWord && spare >= 0) {
      entry.tokens.back() = static_cast<Token>(-spare);
      std::copy(out, end, entry.tokens.begin());
      line.older = std::exchange(line.newer, entry);
    }
    return end;
  }

  uint64_t owner_ = 0;
  std::vector<Line> lines_;
};

}  // namespace dlm::tokenizer
