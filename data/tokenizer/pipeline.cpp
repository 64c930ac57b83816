#include "data/tokenizer/pipeline.h"

#include <atomic>
#include <memory>
#include <utility>

#include "data/tokenizer/unicode.h"
#include "data/tokenizer/word_cache.h"

namespace dlm::tokenizer {
namespace {

[[gnu::flatten]] void encode_words(const Pipeline& pipeline, std::string_view text,
                                   std::vector<Token>& tokens) {
  WordCache& cache = WordCache::of_this_thread(pipeline.serial);
  const auto encode_word = [&](std::string_view word, Token* out) {
    return std::visit([&](const auto& model) { return model.encode(word, out); }, pipeline.model);
  };
  const auto encode_stretch = [&](std::string_view stretch, Token* out) {
    const auto take = [&](std::string_view word) {
      out =
          word.size() == stretch.size() ? encode_word(word, out) : cache.encode({&word, 1}, out, encode_word);
    };
    for_each_word(stretch, pipeline.words, std::cref(take));  // a reference needs no allocation
    return out;
  };
  // One allocation holds the tokens, at most one for each byte, then a copy of the text with the padding that
  // the cache asks for. Pages that are never written cost nothing.
  const size_t token_room = text.size() + WordCache::kMostTokens;
  const std::unique_ptr<Token[]> buffer(
      new Token[token_room + (text.size() + WordCache::kPadding) / sizeof(Token) + 1]);
  char* padded = reinterpret_cast<char*>(buffer.get() + token_room);
  std::fill_n(std::copy(text.begin(), text.end(), padded), WordCache::kPadding, 0);

  Token* end = buffer.get();
  const auto take = [&](std::span<const std::string_view> stretches) {
    end = cache.encode(stretches, end, encode_stretch);
  };
  for_each_stretch({padded, text.size()}, pipeline.words, std::cref(take));
  tokens.insert(tokens.end(), buffer.get(), end);
}

// Appends the added tokens in `text`, and hands what lies between them to `encode_rest`.
template <class Encode>
void split_at_added(const Pipeline& pipeline, const AddedTokens& added, std::string_view text,
                    std::vector<Token>& tokens, Encode encode_rest) {
  size_t start = 0;
  for (size_t i = 0; added.any_ordinary && i < text.size();) {
    const bool possible = added.first_bytes[static_cast<uint8_t>(text[i])];
    const Trie::Match match = possible ? added.spellings.longest(text.substr(i)) : Trie::Match{};
    if (match.size > 0 && !pipeline.pieces[match.token].special) {
      if (i > start) encode_rest(text.substr(start, i - start));
      tokens.push_back(match.token);
      start = i + match.size;
    }
    i += std::max<size_t>(match.size, 1);
  }
  if (start < text.size()) encode_rest(text.substr(start));
}

}  // namespace

std::vector<Token> Pipeline::encode(std::string_view text) const {
  std::vector<Token> tokens;
  std::string storage;
  split_at_added(*this, added, text, tokens, [&](std::string_view raw) {
    split_at_added(*this, added_after_normalizing, normalizer.apply(raw, storage), tokens,
                   [&](std::string_view part) {
                     if (prefix_space && part[0] != ' ') {
                       encode_words(*this, ' ' + std::string(part), tokens);
                     } else {
                       encode_words(*this, part, tokens);
                     }
                   });
  });
  return tokens;
}

std::string Pipeline::decode(std::span<const Token> tokens) const {
  std::string bytes;
  bool first = true;
  for (const Token token : tokens) {
    // A model's output layer may be wider than its tokenizer.
    if (static_cast<size_t>(token) >= pieces.size() || pieces[token].special) continue;
    bytes += std::exchange(first, false) ? pieces[token].first : pieces[token].later;
  }
  return valid_utf8(bytes);
}

uint64_t Pipeline::next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace dlm::tokenizer
