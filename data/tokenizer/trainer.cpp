#include <fmt/format.h>
#include <fmt/ranges.h>

#include <queue>
#include <tuple>
#include <unordered_map>

#include "data/tokenizer/bpe.h"
#include "data/tokenizer/pipeline.h"

namespace dlm::tokenizer {

// Learns merges: again and again, the commonest pair of neighbours becomes a token. Counts are kept up to
// date, so a merge costs only as much as the distinct words that hold its pair.

namespace {

constexpr size_t kLongestWord = 128;  // longer ones are cut, which bounds the cost of a merge
constexpr int64_t kLeastCount = 2;    // a pair that occurs once says nothing about other text

struct Word {
  std::vector<Token> tokens;
  int64_t count;
};

struct PairUse {
  int64_t count = 0;
  std::vector<uint32_t> words;  // that hold the pair, or once did
};

struct Candidate {
  int64_t count;
  Token left, right;

  // Ties go to the oldest tokens, so the result depends on the counts alone.
  bool operator<(const Candidate& other) const {
    return std::tie(count, other.left, other.right) < std::tie(other.count, left, right);
  }
};

std::vector<Word> count_words(std::span<const std::string> texts) {
  std::unordered_map<std::string_view, int64_t> stretches, counts;
  for (const std::string& text : texts) {
    for_each_stretch(text, kTrainedWords, [&](std::span<const std::string_view> some) {
      for (const std::string_view stretch : some) ++stretches[stretch];
    });
  }
  for (const auto& stretch : stretches) {
    for_each_word(stretch.first, kTrainedWords, [&](std::string_view word) {
      for (size_t i = 0; i < word.size(); i += kLongestWord)
        counts[word.substr(i, kLongestWord)] += stretch.second;
    });
  }
  std::vector<Word> words;
  for (const auto& [word, count] : counts) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(word.data());
    words.push_back({{bytes, bytes + word.size()}, count});
  }
  return words;
}

class Trainer {
 public:
  explicit Trainer(std::vector<Word> words) : words_(std::move(words)) {
    for (uint32_t w = 0; w < words_.size(); ++w) {
      const std::vector<Token>& tokens = words_[w].tokens;
      for (size_t i = 1; i < tokens.size(); ++i) add(tokens[i - 1], tokens[i], w);
    }
  }

  // Once queued, a pair's count can only fall. So one that is out of date is put back when it comes up.
  std::optional<Candidate> commonest() {
    for (const auto& [left, right] : unqueued_) queue_.push({pairs_.get(left, right).count, left, right});
    unqueued_.clear();
    while (!queue_.empty() && queue_.top().count >= kLeastCount) {
      const Candidate top = queue_.top();
      queue_.pop();
      const int64_t count = pairs_.get(top.left, top.right).count;
      if (count == top.count) return top;
      queue_.push({count, top.left, top.right});
    }
    return std::nullopt;
  }

  void merge(Token left, Token right, Token result) {
    for (const uint32_t w : std::exchange(pairs_.at(left, right).words, {})) {
      std::vector<Token>& tokens = words_[w].tokens;
      size_t kept = 0;
      for (size_t i = 0; i < tokens.size(); ++i) {
        if (tokens[i] != left || i + 1 == tokens.size() || tokens[i + 1] != right) {
          tokens[kept++] = tokens[i];
          continue;
        }
        if (kept > 0) {
          remove(tokens[kept - 1], left, w);
          add(tokens[kept - 1], result, w);
        }
        if (++i + 1 < tokens.size()) {
          remove(right, tokens[i + 1], w);
          add(result, tokens[i + 1], w);
        }
        tokens[kept++] = result;
      }
      tokens.resize(kept);
    }
  }

 private:
  void add(Token left, Token right, uint32_t word) {
    PairUse& use = pairs_.at(left, right);
    use.count += words_[word].count;
    if (use.words.empty()) unqueued_.emplace_back(left, right);
    if (use.words.empty() || use.words.back() != word) use.words.push_back(word);
  }

  void remove(Token left, Token right, uint32_t word) { pairs_.at(left, right).count -= words_[word].count; }

  std::vector<Word> words_;
  PairTable<PairUse> pairs_;
  std::vector<std::pair<Token, Token>> unqueued_;
  std::priority_queue<Candidate> queue_;
};

}  // namespace

MergeList train_merges(std::span<const std::string> texts, int most) {
  std::vector<std::string> bytes_of(256);
  for (int byte = 0; byte < 256; ++byte) bytes_of[byte] = static_cast<char>(byte);
  Trainer trainer(count_words(texts));
  MergeList merges;
  for (int rank = 0; rank < most; ++rank) {
    const std::optional<Candidate> pair = trainer.commonest();
    if (!pair) break;
    trainer.merge(pair->left, pair->right, static_cast<Token>(bytes_of.size()));
    merges.emplace_back(bytes_of[pair->left], bytes_of[pair->right]);
    bytes_of.push_back(bytes_of[pair->left] + bytes_of[pair->right]);
  }
  return merges;
}

namespace {

constexpr const char* kAddedToken =
    R"({{"id": {}, "content": "{}", "single_word": false, "lstrip": false, "rstrip": false, )"
    R"("normalized": false, "special": true}})";

// Shards and runs compare tokenizers by their bytes, so the layout is fixed.
constexpr const char* kFile = R"({{
  "version": "1.0",
  "truncation": null,
  "padding": null,
  "added_tokens": [
    {}
  ],
  "normalizer": null,
  "pre_tokenizer": {{"type": "Sequence", "pretokenizers": [
    {{"type": "Digits", "individual_digits": true}},
    {{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}}
  ]}},
  "post_processor": null,
  "decoder": {{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}},
  "model": {{
    "type": "BPE",
    "vocab": {{
      {}
    }},
    "merges": [
      {}
    ]
  }}
}}
)";

std::string in_quotes(const std::string& text) { return nlohmann::json(text).dump(); }

}  // namespace

std::string trained_json(const MergeList& merges) {
  std::vector<std::string> added, vocabulary, pairs;
  const auto add_token = [&](std::string_view bytes) {
    vocabulary.push_back(fmt::format("{}: {}", in_quotes(spell_bytes(bytes)), vocabulary.size()));
  };
  for (const char* name : {"<|begin|>", "<|separator|>", "<|end|>"}) {
    added.push_back(fmt::format(kAddedToken, vocabulary.size(), name));
    add_token(name);
  }
  for (int byte = 0; byte < 256; ++byte) add_token(std::string(1, static_cast<char>(byte)));
  for (const auto& [left, right] : merges) {
    add_token(left + right);
    pairs.push_back(in_quotes(spell_bytes(left) + " " + spell_bytes(right)));
  }
  return fmt::format(kFile, fmt::join(added, ",\n    "), fmt::join(vocabulary, ",\n      "),
                     fmt::join(pairs, ",\n      "));
}

}  // namespace dlm::tokenizer
