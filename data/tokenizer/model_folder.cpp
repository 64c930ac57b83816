#include "data/tokenizer/model_folder.h"

#include <algorithm>
#include <cctype>
#include <climits>
#include <filesystem>

#include "data/io/files.h"
#include "data/readers/records.h"
#include "data/tokenizer/json_field.h"
#include "data/tokenizer/pipeline.h"
#include "engine/error.h"

namespace dlm::tokenizer {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

Json read_settings(const std::string& name) {
  Json settings = Json::object();
  for (const char* file : {"special_tokens_map.json", "tokenizer_config.json"}) {
    std::string path;
    try {
      path = is_file(name) ? fs::path(name).replace_filename(file).string() : locate(name, file);
    } catch (const InputError&) {
      continue;  // a model on the hub need not have it
    }
    if (is_file(path)) settings.update(read_json_object(path, kFileLimits));
  }
  return settings;
}

// A string, or an object with its `content`.
std::string token_name(const Field& setting, const char* usual) {
  return (setting.json().is_object() ? setting["content"] : setting).text_or(usual);
}

Json word_piece_json(const fs::path& folder, const Field& settings) {
  Json root =
      Json::parse(R"({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "BertPreTokenizer"},
    "normalizer": {"type": "BertNormalizer", "clean_text": true},
    "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    "model": {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}})");
  bool has_capitals = false;
  Token next = 0;
  for (const std::string& token : read_lines(folder / "vocab.txt")) {
    root["model"]["vocab"][token] = next++;
    has_capitals |= token[0] >= 'A' && token[0] <= 'Z';
  }
  root["model"]["unk_token"] = token_name(settings["unk_token"], "[UNK]");
  root["normalizer"]["lowercase"] = settings["do_lower_case"].flag_or(!has_capitals);
  root["normalizer"]["handle_chinese_chars"] = settings["tokenize_chinese_chars"].flag_or(true);
  root["normalizer"]["strip_accents"] = settings["strip_accents"].json();
  return root;
}

Json byte_level_json(const fs::path& folder, const Field& settings) {
  const Json stage = {{"type", "ByteLevel"},
                      {"add_prefix_space", settings["add_prefix_space"].flag_or(false)},
                      {"trim_offsets", true},
                      {"use_regex", true}};
  std::vector<std::string> merges = read_lines(folder / "merges.txt");
  std::erase_if(merges, [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  return {{"version", "1.0"},
          {"added_tokens", Json::array()},
          {"pre_tokenizer", stage},
          {"decoder", stage},
          {"model",
           {{"type", "BPE"},
            {"vocab", read_json_object(folder / "vocab.json", kFileLimits)},
            {"merges", merges}}}};
}

}  // namespace

void add_special_token(Json& root, const std::string& name) {
  const Json& vocabulary = root["model"]["vocab"];
  if (!vocabulary.contains(name)) return;
  root["added_tokens"].push_back({{"id", vocabulary[name]},
                                  {"content", name},
                                  {"special", true},
                                  {"single_word", false},
                                  {"lstrip", false},
                                  {"rstrip", false},
                                  {"normalized", false}});
}

std::optional<std::string> json_from_vocabulary(const std::string& folder) {
  const fs::path path = folder;
  const bool is_bert = is_file(path / "vocab.txt");
  if (is_file(path / "tokenizer.json") || !(is_bert || is_file(path / "merges.txt"))) return std::nullopt;
  const Json settings = read_settings(folder);
  const Field field(settings, folder + "/tokenizer_config.json");
  Json root = is_bert ? word_piece_json(path, field) : byte_level_json(path, field);
  for (const char* name : {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<s>", "<pad>", "</s>", "<unk>",
                           "<mask>", "<|endoftext|>"}) {
    add_special_token(root, name);
  }
  return root.dump();
}

std::string with_configured_frame(const std::string& json, const std::string& name) {
  const Json settings = read_settings(name);
  const Field field(settings, name + ": tokenizer_config.json");
  const std::string end = token_name(field["eos_token"], token_name(field["sep_token"], "").c_str());
  if (end.empty()) return json;
  const std::string begin =
      token_name(field["bos_token"], token_name(field["cls_token"], end.c_str()).c_str());
  Json root = parse_json_object(json, kFileLimits);
  const auto with_id = [&](const std::string& token) -> Json {
    for (const Json& added : root.value("added_tokens", Json())) {
      if (added["content"] == token) return {token, added["id"]};
    }
    if (!root["model"]["vocab"].contains(token))
      field.fail(Field::excerpt(token), " is not in the vocabulary");
    add_special_token(root, token);
    return {token, root["model"]["vocab"][token]};
  };
  root["post_processor"] = {{"type", "BertProcessing"}, {"cls", with_id(begin)}, {"sep", with_id(end)}};
  return root.dump();
}

namespace {

// "model" or "owner/model".
bool is_model_name(std::string_view name) {
  const size_t slash = name.find('/');
  return !name.ends_with(".json") && is_name_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name_part(name.substr(slash + 1)));
}

// The client prints where the file lies in its cache.
std::string ask_client(const std::string& name, const std::string& file, bool offline) {
  ChildProcess client({"hf", "download", name, file, "--quiet"}, -1, offline ? "HF_HUB_OFFLINE=1" : "");
  const std::string missing = name + ": no such file or folder";
  if (!client.started())
    throw InputError(missing + "; a model's name needs the hf command (pip install huggingface_hub)");
  std::string path(PATH_MAX, 0);
  path.resize(client.read(path.data(), path.size()));
  if (const auto failure = client.failure())
    throw InputError(concat(missing, ", and fetching its ", file, " failed: ", *failure));
  return path.substr(0, path.find('\n'));
}

}  // namespace

// A leading dash or dot is ruled out, so the client cannot take a name for a flag, nor for a way out.
bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) || c == '_'; };
  const auto is_allowed = [&](char c) { return is_word(c) || c == '-' || c == '.'; };
  return !part.empty() && is_word(part[0]) && std::all_of(part.begin(), part.end(), is_allowed);
}

std::string locate(const std::string& name, const std::string& file) {
  if (is_folder(name)) return fs::path(name) / file;
  if (is_present(name) || !is_model_name(name)) return name;
  try {
    return ask_client(name, file, true);  // so that a cached model needs no network, and never changes
  } catch (const InputError&) {
    // "runs/typo" is a mistyped path when runs/ is there, and its name should not leave the machine.
    return is_folder(fs::path(name).parent_path()) ? name : ask_client(name, file, false);
  }
}

}  // namespace dlm::tokenizer
