#include "eval/answers.h"

#include <algorithm>

#include "data/corpus/trained_texts.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr std::string_view kSpaces = " \t\n";

struct ListedRows final : Corpus {
  int64_t size() const override { return std::ssize(examples); }
  RowShape shape(int64_t row) const override { return examples[row].shape; }
  Example at(int64_t row) const override { return examples[row]; }

  std::vector<Example> examples;
};

// The two are tokenised as one text, and a token that straddles them is the target's.
Example continuation(const std::string& source, const std::string& target, const Tokenizer& tokenizer) {
  const std::string words = source.substr(0, source.find_last_not_of(kSpaces) + 1);
  const bool is_spaced = words != source || target.find_first_of(kSpaces) == 0;
  std::vector<Token> tokens = tokenizer.encode(source + (is_spaced ? "" : " ") + target);
  const std::vector<Token> prompt = tokenizer.encode(words);
  const auto shared = static_cast<int>(std::ranges::mismatch(tokens, prompt).in1 - tokens.begin());
  tokens.insert(tokens.begin(), tokenizer.special().begin);
  return {{shared + 1, static_cast<int>(tokens.size()) - shared - 1}, std::move(tokens)};
}

}  // namespace

Split load_answers(const DataOptions& options, const Tokenizer& tokenizer, const Notice& notice) {
  Split split = load_split(options, tokenizer, notice);
  if (tokenizer.has_template()) return split;
  const auto rows = std::make_shared<ListedRows>();
  split.record_of_row.clear();
  split.texts.clear();
  for (int64_t record = 0; record < std::ssize(split.pairs); ++record) {
    for (const std::string& target : split.pairs[record].targets) {
      const auto& [shape, tokens] =
          rows->examples.emplace_back(continuation(split.pairs[record].source, target, tokenizer));
      const std::string place = concat(options.files.front(), ": record ", record + 1);
      if (shape.target == 0) throw InputError(place + ": its target has no tokens");
      if (std::ssize(tokens) > options.context)
        throw InputError(
            concat(place, " has ", tokens.size(), " tokens, and data.context is ", options.context));
      if (options.target_length > 0 && shape.target > options.target_length)
        throw InputError(concat(place, ": its target is longer than data.target_length"));
      split.texts.push_back({rows->size() - 1, 0, prefix_hashes(std::span(tokens).subspan(1)).back()});
      split.record_of_row.push_back(record);
    }
  }
  split.rows = rows;
  return split;
}

}  // namespace dlm
