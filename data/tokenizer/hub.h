#pragma once

#include <string>
#include <string_view>

namespace dlm::tokenizer {

// The path of `file` in what `name` stands for: that file, a folder that holds it, or a model on the
// Hugging Face hub, which the hub's client finds in its cache or fetches.
std::string locate(const std::string& name, const std::string& file = "tokenizer.json");

// Whether `part` may name an owner, a model or one of its files.
bool is_name_part(std::string_view part);

}  // namespace dlm::tokenizer
