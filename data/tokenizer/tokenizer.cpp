#include "data/tokenizer/tokenizer.h"

#include <atomic>
#include <charconv>
#include <memory>
#include <utility>

#include "data/io/files.h"
#include "data/tokenizer/model_folder.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/unicode.h"
#include "data/tokenizer/word_cache.h"
#include "engine/error.h"

namespace dlm {

struct Tokenizer::Model {
  std::string origin, json;
  tokenizer::Pipeline pipeline;
};

Tokenizer Tokenizer::load(const std::string& name) {
  const std::optional<std::string> made = tokenizer::json_from_vocabulary(name);
  const std::string origin = made ? name : tokenizer::locate(name);
  const Tokenizer found = made ? parse(*made, origin) : parse(map_file(origin).bytes, origin);
  if (found.model_->pipeline.special) return found.with_published_in(name);
  return parse(tokenizer::with_configured_frame(found.json(), name), origin);
}

Tokenizer Tokenizer::parse(std::string_view json, const std::string& origin) {
  tokenizer::Pipeline pipeline = read_at(origin, [&] { return tokenizer::read_pipeline(json); });
  Tokenizer parsed;
  parsed.model_ = std::make_shared<Model>(Model{origin, std::string(json), std::move(pipeline)});
  return parsed;
}

Tokenizer Tokenizer::train(std::span<const std::string> texts, int vocabulary) {
  constexpr int kLeast = tokenizer::kTokensBeforeMerges, kMost = tokenizer::kMostTokens;
  if (vocabulary < kLeast || vocabulary > kMost) {
    throw InputError(concat("a vocabulary of ", vocabulary, " tokens cannot be trained: it needs at least ",
                            kLeast, " (the bytes and 3 special tokens) and at most ", kMost));
  }
  return parse(tokenizer::trained_json(tokenizer::train_merges(texts, vocabulary - kLeast)),
               "the trained tokenizer");
}

std::vector<Token> Tokenizer::encode(std::string_view text) const { return model_->pipeline.encode(text); }
int Tokenizer::size() const { return static_cast<int>(model_->pipeline.pieces.size()); }
Token Tokenizer::unknown() const { return model_->pipeline.unknown; }
const std::string& Tokenizer::json() const { return model_->json; }

// What `transformers` replaces in the whole text, in its order. The decoder has seen to . ? ! and ,
std::string Tokenizer::decode(std::span<const Token> tokens, bool joins_apostrophes) const {
  std::string text = model_->pipeline.decode(tokens);
  if (!joins_apostrophes || !model_->pipeline.cleans_up) return text;
  for (const std::string_view spaced : {" ' ", " n't", " 'm", " 's", " 've", " 're"}) {
    const std::string_view joined = spaced.substr(1, spaced.find(' ', 1) - 1);
    for (size_t i = 0; (i = text.find(spaced, i)) != std::string::npos; i += joined.size())
      text.replace(i, spaced.size(), joined);
  }
  return text;
}

std::vector<Token> Tokenizer::encode_parts(std::span<const Part> parts) const {
  const tokenizer::Pipeline& pipeline = model_->pipeline;
  std::vector<Token> tokens;
  std::string waiting;
  const auto flush = [&] {
    std::ranges::copy(encode(std::exchange(waiting, {})), std::back_inserter(tokens));
  };
  for (auto [text, is_raw] : parts) {
    while (is_raw && !text.empty()) {
      auto match = pipeline.added.spellings.longest(text);
      if (match.size == 0) match = pipeline.added_after_normalizing.spellings.longest(text);
      if (match.size > 0 && pipeline.pieces[match.token].special) {
        flush();
        tokens.push_back(match.token);
      } else {
        waiting += text.substr(0, std::max<size_t>(match.size, 1));
      }
      text.remove_prefix(std::max<size_t>(match.size, 1));
    }
    waiting += text;
  }
  flush();
  return tokens;
}

SpecialTokens Tokenizer::special() const {
  const std::optional<SpecialTokens>& special = model_->pipeline.special;
  if (special) return *special;
  throw InputError(model_->origin +
                   ": no special token can end a text; add one named <|endoftext|>, or name one as eos_token "
                   "in tokenizer_config.json");
}

std::string format_tokens(std::span<const Token> tokens) {
  constexpr size_t kWidest = sizeof "-2147483648";
  std::string text(tokens.size() * kWidest, ' ');
  char* next = text.data();
  for (const Token token : tokens) next = std::to_chars(next, next + kWidest, token).ptr + 1;
  text.resize(tokens.empty() ? 0 : next - 1 - text.data());
  return text;
}

}  // namespace dlm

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
