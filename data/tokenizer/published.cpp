#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include "data/io/files.h"
#include "data/readers/text_stream.h"
#include "data/tokenizer/json_field.h"
#include "data/tokenizer/pipeline.h"
#include "data/tokenizer/tokenizer.h"

// What a published model adds to its tokenizer: end tokens, and a chat template as chat_template.py saw it.
namespace dlm {

struct Tokenizer::Published {
  std::string json;
  std::vector<Token> ends;
  // The text between two turns, by their roles: "start user", "user assistant", "user answer" and so on.
  std::map<std::string, std::string> joints;
  std::set<std::string> trimmed_roles;
  // If earlier answers lose their thoughts: the characters that are then dropped from their start.
  std::optional<std::string> after_thought;
  SpecialTokens frame;

  std::string_view kept_of(const std::string& role, std::string_view text) const {
    constexpr std::string_view kThoughtEnd = "</think>";
    if (const size_t end = text.rfind(kThoughtEnd);
        after_thought && role == "assistant" && end != text.npos) {
      text.remove_prefix(end + kThoughtEnd.size());
      text.remove_prefix(std::min(text.find_first_not_of(*after_thought), text.size()));
    }
    return trimmed_roles.contains(role) ? trimmed(text) : text;
  }

  std::vector<Token> encode(std::span<const Turn> turns, const Tokenizer& owner) const {
    std::vector<Part> parts;
    std::string before = "start";
    const auto join = [&](const std::string& role, std::string_view text) {
      const auto joint = joints.find(concat(before, " ", role));
      if (joint == joints.end())
        throw InputError(concat("the model's chat template has no place for \"", role, "\" after \"", before,
                                "\", at the turn: ", tokenizer::Field::excerpt(text)));
      parts.push_back({joint->second, true});
      before = role;
    };
    for (const Turn& turn : turns) {
      join(turn.role, turn.text);
      parts.push_back({kept_of(turn.role, turn.text), false});
    }
    join("answer", turns.back().text);
    return owner.encode_parts(parts);
  }
};

// A row is begin, source, separator, target, end. So a chat's first and last tokens serve as the first two.
Tokenizer Tokenizer::with_published(std::string json, const std::string& origin) const {
  const auto made = std::make_shared<Published>();
  read_at(origin, [&] {
    const nlohmann::json root = parse_json_object(json, tokenizer::kFileLimits);
    const tokenizer::Field ends = tokenizer::Field(root)["ends"], chat = tokenizer::Field(root)["chat"];
    for (size_t i = 0; i < ends.size(); ++i) made->ends.push_back(ends.item(i).number_below(size()));
    for (const auto& joint : chat["joints"].json().items())
      made->joints[joint.key()] = chat["joints"][joint.key().c_str()].text();
    for (size_t i = 0; i < chat["trims"].size(); ++i)
      made->trimmed_roles.insert(chat["trims"].item(i).text());
    if (chat["after_thought"].present()) made->after_thought = chat["after_thought"].text();
    if (!made->joints.empty()) {
      const std::vector<Token> tokens = made->encode({{{"user", "?"}}}, *this);
      if (tokens.size() < 3) chat.fail("the template writes nothing around a turn");
      made->frame = {tokens.front(), tokens.back(), ends.item(0).number_below(size())};
    }
  });
  made->json = std::move(json);
  Tokenizer both = *this;
  both.published_ = made;
  return both;
}

Tokenizer Tokenizer::with_published_in(const std::string& folder) const {
  const std::string path = std::filesystem::path(folder) / kPublishedFile;
  return is_present(path) ? with_published(read_file(path), path) : *this;
}

void Tokenizer::save_published_in(const std::string& folder) const {
  if (published_) write_file(std::filesystem::path(folder) / kPublishedFile, published_->json);
}

std::string Tokenizer::published() const { return published_ ? published_->json : ""; }
bool Tokenizer::has_template() const { return published_ && !published_->joints.empty(); }

bool Tokenizer::has_template_of(const Tokenizer& other) const {
  return has_template() == other.has_template() &&
         (!has_template() || published_->joints == other.published_->joints);
}

SpecialTokens Tokenizer::frame(bool of_pairs) const {
  return of_pairs && has_template() ? published_->frame : special();
}

std::vector<Token> Tokenizer::ends() const {
  std::vector<Token> ends{frame(true).end, special().end};
  if (published_) ends.insert(ends.end(), published_->ends.begin(), published_->ends.end());
  return ends;
}

std::vector<Token> Tokenizer::encode_source(const Record& record) const {
  if (has_template()) {
    const Turn alone{"user", record.source};
    const std::vector<Token> tokens =
        published_->encode(record.turns.empty() ? std::span(&alone, 1) : record.turns, *this);
    if (tokens.size() < 2 || tokens.front() != frame(true).begin || tokens.back() != frame(true).separator)
      throw InputError(
          "the model's chat template starts or ends this chat with another token than a lone question");
    return {tokens.begin() + 1, tokens.end() - 1};
  }
  if (record.turns.empty()) return encode(record.source);
  std::vector<Token> tokens;
  for (const Turn& turn : record.turns) {
    if (&turn != record.turns.data()) tokens.push_back(special().separator);
    std::ranges::copy(encode(turn.text), std::back_inserter(tokens));
  }
  return tokens;
}

std::vector<Token> Tokenizer::encode_answer(std::string_view text) const {
  return encode(has_template() && published_->trimmed_roles.contains("assistant") ? trimmed(text) : text);
}

}  // namespace dlm
