#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace dlm::tokenizer {

// What the other files of a model's folder say. It is written into one tokenizer.json, which a run can store.

// Lists a token as special in a tokenizer.json, if its vocabulary has it.
void add_special_token(nlohmann::json& root, const std::string& name);

// A tokenizer.json for a folder that has only BERT's vocab.txt, or GPT-2's vocab.json and merges.txt.
std::optional<std::string> json_from_vocabulary(const std::string& folder);

// `json` with a post-processor for the begin and end tokens that the model's settings name, if they do.
// `name` is as for locate.
std::string with_configured_frame(const std::string& json, const std::string& name);

// The path of `file` in what `name` stands for: that file, a folder that holds it, or a model on the
// Hugging Face hub, which the hub's client finds in its cache or fetches.
std::string locate(const std::string& name, const std::string& file = "tokenizer.json");

// Whether `part` may name an owner, a model or one of its files.
bool is_name_part(std::string_view part);

}  // namespace dlm::tokenizer
