#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "data/tokenizer/tokenizer.h"

namespace dlm::tokenizer {

// What the other files of a model's folder say. It is written into one tokenizer.json, which a run can store.

// Lists a token as special in a tokenizer.json, if its vocabulary has it.
void add_special_token(nlohmann::json& root, const std::string& name);

// A tokenizer.json for a folder that has only BERT's vocab.txt, or the vocab.json and merges.txt of GPT-2
// or Qwen.
std::optional<std::string> json_from_vocabulary(const std::string& folder);

// `json` with a post-processor for the begin and end tokens that the model's settings name, if they do.
// `name` is as for locate.
std::string with_configured_frame(const std::string& json, const std::string& name);

// For Tokenizer::with_published. "ends" and "chat" are what dlm reads. The model's own "config",
// "generation_config" and "tokenizer_config" are kept for an export, and the last has the "chat_template".
std::string published_json(const std::string& name, const Tokenizer& tokenizer);

// The path of `file` in what `name` stands for: that file, a folder that holds it, or a model on the
// Hugging Face hub, as owner/model or owner/model@revision. The hub's client finds it in its cache or
// fetches it. All of a model's files come from the revision of the first that was asked for.
std::string locate(const std::string& name, const std::string& file = "tokenizer.json");
// Whether the file is there without fetching it.
bool is_at_hand(const std::string& name, const std::string& file);
// A name that stands for the same files from any folder and on any day. One of them has been located.
std::string lasting_name(const std::string& name);

// Whether `part` may name an owner, a model or one of its files.
bool is_name_part(std::string_view part);

}  // namespace dlm::tokenizer
