#include "sample/prompt.h"

#include <algorithm>

#include "data/corpus/rows.h"
#include "data/readers/text_stream.h"
#include "engine/error.h"

namespace dlm {
namespace {

// A chat that is too long loses its oldest exchanges, and if need be the start of what is left.
Prompt prompt_of_turns(Record asked, const DataOptions& options, const Tokenizer& tokenizer,
                       const Notice& notice) {
  std::vector<Turn>& turns = asked.turns;
  std::vector<Token> tokens = tokenizer.encode_source(asked);
  const int64_t length = std::ssize(tokens), most = longest_source(options);
  while (std::ssize(tokens) > most) {
    const auto first = std::ranges::find_if(turns, [](const Turn& turn) { return turn.role != "system"; });
    const auto next =
        std::ranges::find(first + (first == turns.end() ? 0 : 1), turns.end(), "user", &Turn::role);
    if (next == turns.end()) break;
    turns.erase(first, next);
    tokens = tokenizer.encode_source(asked);
  }
  tokens.erase(tokens.begin(), tokens.end() - std::min(std::ssize(tokens), most));
  const int64_t cut = length - std::ssize(tokens);
  if (cut > 0 && notice) notice(concat("a chat of ", length, " tokens lost its oldest ", cut));
  tokens.insert(tokens.begin(), tokenizer.frame(true).begin);
  tokens.push_back(tokenizer.frame(true).separator);
  return {
      .text = std::move(asked.source), .tokens = std::move(tokens), .tokens_cut = cut, .is_answered = true};
}

}  // namespace

// White space divides into tokens by what follows it: a space joins the next word, and a run of line feeds
// gives up its last. So other white space is encoded before a letter, whose token is then dropped.
Prompt make_prompt(Record asked, bool conditional, const DataOptions& options, const Tokenizer& tokenizer,
                   const Notice& notice) {
  const bool has_turns = !asked.turns.empty();
  if (tokenizer.has_template() ? conditional || has_turns || !asked.source.empty() : conditional && has_turns)
    return prompt_of_turns(std::move(asked), options, tokenizer, notice);
  Prompt prompt{.text = std::move(asked.source), .is_answered = conditional};
  prompt.holds_back_space = !conditional && prompt.text.ends_with(' ');
  const bool is_open = !conditional && (prompt.text.ends_with('\n') || prompt.text.ends_with('\t'));
  const std::string encoded =
      conditional ? std::string(field_text(prompt.text)) : prompt.lead() + (is_open ? "a" : "");
  prompt.tokens = encode_prompt(encoded, conditional, options, tokenizer, notice);
  prompt.tokens_cut =
      std::ssize(tokenizer.encode(encoded)) + (conditional ? 2 : 1) - std::ssize(prompt.tokens);
  if (is_open && prompt.tokens.size() > 1) prompt.tokens.pop_back();
  return prompt;
}

Prompt raw_prompt(std::string text, bool conditional, const DataOptions& options,
                  const Tokenizer& tokenizer) {
  std::vector<Token> tokens = tokenizer.encode_parts({{{text, true}}});
  if (tokens.empty()) tokens.push_back(tokenizer.special().begin);
  if (std::ssize(tokens) >= options.context)
    throw InputError(
        concat("a raw prompt has ", tokens.size(), " tokens, and data.context is ", options.context));
  return {.text = std::move(text), .tokens = std::move(tokens), .is_answered = conditional};
}

Prompt prompt_with_gaps(std::string text, const std::string& marker, const Tokenizer& tokenizer) {
  if (text.find(marker) == std::string::npos) throw InputError(concat("--gap: a prompt has no ", marker));
  std::vector<Token> tokens{tokenizer.special().begin};
  for (size_t start = 0, gap = 0; gap != std::string::npos; start = gap + marker.size()) {
    gap = text.find(marker, start);
    std::string_view known = std::string_view(text).substr(start, gap - start);
    if (gap != std::string::npos && known.ends_with(' ')) known.remove_suffix(1);
    std::ranges::copy(tokenizer.encode(known), std::back_inserter(tokens));
    if (gap != std::string::npos) tokens.push_back(kNoToken);
  }
  return {.text = std::move(text), .tokens = std::move(tokens), .is_answered = true};
}

// Half a character decodes as U+FFFD, which a sample that completed it would take back.
std::span<const Token> continued(std::span<const Token> prompt, const Tokenizer& tokenizer) {
  const bool starts_anew = prompt.back() == tokenizer.special().separator ||
                           std::ranges::count(prompt, kNoToken) > 0 ||
                           tokenizer.decode(prompt).ends_with("\xef\xbf\xbd");
  return starts_anew ? std::span<const Token>() : prompt;
}

std::string text_after(std::string_view lead, std::string_view whole) {
  for (const char byte : lead) whole.remove_prefix(whole.starts_with(byte) ? 1 : 0);
  return std::string(whole);
}

std::string decode_after(std::span<const Token> prompt, std::span<const Token> sample,
                         const Tokenizer& tokenizer) {
  const std::span<const Token> lead = continued(prompt, tokenizer);
  std::vector<Token> whole(lead.begin(), lead.end());
  whole.insert(whole.end(), sample.begin(), sample.end());
  return text_after(tokenizer.decode(lead), tokenizer.decode(whole));
}

}  // namespace dlm
