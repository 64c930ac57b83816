#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

// What the other files of a model's folder say. It is written into one tokenizer.json, which a run can store.
namespace dlm::tokenizer {

// Lists a token as special in a tokenizer.json, if its vocabulary has it.
void add_special_token(nlohmann::json& root, const std::string& name);

// A tokenizer.json for a folder that has only BERT's vocab.txt, or GPT-2's vocab.json and merges.txt.
std::optional<std::string> json_from_vocabulary(const std::string& folder);

// `json` with a post-processor for the begin and end tokens that the model's settings name, if they do.
// `name` is as for locate.
std::string with_configured_frame(const std::string& json, const std::string& name);

}  // namespace dlm::tokenizer
