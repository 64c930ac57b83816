#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/tokenizer/format.h"

namespace dlm::tokenizer {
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
