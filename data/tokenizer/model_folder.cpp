#include "data/tokenizer/model_folder.h"

#include <algorithm>
#include <cctype>
#include <climits>
#include <filesystem>
#include <map>
#include <set>

#include "data/io/files.h"
#include "data/readers/records.h"
#include "data/tokenizer/json_field.h"
#include "data/tokenizer/pipeline.h"
#include "engine/error.h"

namespace dlm::tokenizer {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Empty if the model has no such file.
std::string locate_optional(const std::string& name, const std::string& file) {
  try {
    const std::string path =
        is_file(name) ? fs::path(name).replace_filename(file).string() : locate(name, file);
    return is_file(path) ? path : "";
  } catch (const InputError&) {
    return "";
  }
}

Json read_optional(const std::string& name, const std::string& file) {
  const std::string path = locate_optional(name, file);
  return path.empty() ? Json::object() : read_json_object(path, kFileLimits);
}

Json read_settings(const std::string& name) {
  Json settings = read_optional(name, "special_tokens_map.json");
  settings.update(read_optional(name, "tokenizer_config.json"));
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

// The two files do not say how text is cut into words. The class that transformers would choose does.
bool has_qwen_words(const fs::path& folder, const Field& settings) {
  const Field kind = settings["tokenizer_class"];
  std::string name = kind.text_or("");
  if (name.ends_with("Fast")) name.resize(name.size() - std::string_view("Fast").size());
  const std::set<std::string> known{"", "GPT2Tokenizer", "RobertaTokenizer", "BartTokenizer",
                                    "Qwen2Tokenizer"};
  if (!known.contains(name)) kind.refuse(kind.text() + " without a tokenizer.json");
  const Json type = read_optional(folder, "config.json")["model_type"];
  return name == "Qwen2Tokenizer" || (name.empty() && (type == "qwen2" || type == "qwen3"));
}

Json byte_level_json(const fs::path& folder, const Field& settings) {
  const bool is_qwen = has_qwen_words(folder, settings);
  const Json stage = {{"type", "ByteLevel"},
                      {"add_prefix_space", settings["add_prefix_space"].flag_or(false)},
                      {"trim_offsets", true},
                      {"use_regex", !is_qwen}};
  std::vector<std::string> merges = read_lines(folder / "merges.txt");
  std::erase_if(merges, [](const std::string& line) { return line.empty() || line.starts_with("#version"); });
  Json root{{"version", "1.0"},
            {"added_tokens", Json::array()},
            {"pre_tokenizer", stage},
            {"decoder", stage},
            {"model",
             {{"type", "BPE"},
              {"vocab", read_json_object(folder / "vocab.json", kFileLimits)},
              {"merges", merges}}}};
  if (!is_qwen) return root;
  const Json split = {
      {"type", "Split"}, {"pattern", {{"Regex", kQwenPattern}}}, {"behavior", "Isolated"}, {"invert", false}};
  root["normalizer"] = {{"type", "NFC"}};
  root["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, stage}}};
  return root;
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
  for (const auto& listed : field["added_tokens_decoder"].json().items()) {
    const std::string& id = listed.key();
    const Field token = field["added_tokens_decoder"][id.c_str()];
    Json& added = root["added_tokens"];
    if (std::ranges::any_of(added,
                            [&](const Json& known) { return known["content"] == token["content"].text(); }))
      continue;
    added.push_back(token.json());
    added.back()["id"] = Json::parse(id, nullptr, false);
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

constexpr const char* kTemplateScript =
#include "chat_template.h"
    ;

// Of several named templates, the default one.
std::string template_of(const std::string& name, const Field& settings) {
  const Field stored = settings["chat_template"];
  constexpr const char* kFile = "chat_template.jinja";
  const std::string path = !stored.present() || is_at_hand(name, kFile) ? locate_optional(name, kFile) : "";
  if (!path.empty()) return valid_utf8(read_file(path));
  if (!stored.json().is_array()) return stored.text_or("");
  for (size_t i = 0; i < stored.size(); ++i) {
    if (stored.item(i)["name"].text() == "default") return stored.item(i)["template"].text();
  }
  stored.fail("has no template that is named default");
}

Json study_template(const std::string& name, const std::string& source, const Field& settings) {
  Json tokens = Json::object();
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) {
    if (settings[key].present()) tokens[key] = token_name(settings[key], "");
  }
  Spool input(0);
  input.write(Json{{"template", source}, {"tokens", tokens}}.dump());
  ChildProcess python({"python3", "-c", kTemplateScript}, input.descriptor());
  std::string output(size_t{1} << 20, 0);
  output.resize(python.started() ? python.read(output.data(), output.size()) : 0);
  if (output.size() == size_t{1} << 20)
    throw InputError(name + ": its chat_template does not fit: it writes too much");
  const std::optional<std::string> failure = python.started() ? python.failure() : "ModuleNotFoundError";
  if (!failure) return Json::parse(output);
  if (failure->starts_with("ModuleNotFoundError"))
    throw InputError(name + ": its chat_template needs python3 with jinja2: python3 -m pip install jinja2");
  throw InputError(
      concat(name, ": its chat_template does not fit: ", failure->substr(failure->find(' ') + 1)));
}

}  // namespace

// A base model may come with its chat model's template. It is known by not ending where the template does.
std::string published_json(const std::string& name, const Tokenizer& tokenizer) {
  // If the hub cannot say, a chat model must not pass for a base model.
  locate(name, "tokenizer_config.json");
  Json root{{"config", read_optional(name, "config.json")},
            {"generation_config", read_optional(name, "generation_config.json")},
            {"tokenizer_config", read_optional(name, "tokenizer_config.json")}};
  const Field settings(root["tokenizer_config"], name + ": tokenizer_config.json");
  const auto first_token = [&](const std::string& text) {
    const std::vector<Token> tokens = tokenizer.encode_parts({{{text, true}}});
    return !tokens.empty() && tokenizer.decode({tokens.data(), 1}).empty() ? tokens[0] : kNoToken;
  };
  std::vector<Token> ends{first_token(token_name(settings["eos_token"], ""))};
  for (const char* file : {"generation_config", "config"}) {
    const Field ids = Field(root[file], concat(name, ": ", file, ".json"))["eos_token_id"];
    for (size_t i = 0; ids.present() && i < (ids.json().is_array() ? ids.size() : 1); ++i)
      ends.push_back((ids.json().is_array() ? ids.item(i) : ids).number_below(INT32_MAX));
  }
  std::erase_if(ends, [&](Token end) { return end == kNoToken || end >= tokenizer.size(); });
  if (const std::string source = template_of(name, settings); !source.empty()) {
    const Json chat = study_template(name, source, settings);
    const Token closing = first_token(chat["closing"]);
    if (closing == kNoToken)
      throw InputError(name + ": its chat_template does not fit: no special token ends an answer");
    if (std::erase(ends, closing) > 0) {
      ends.insert(ends.begin(), closing);
      root["chat"] = chat;
    }
    root["tokenizer_config"]["chat_template"] = source;
  }
  root["ends"] = ends;
  root["config"].erase("_name_or_path");  // which may be a private path
  root["tokenizer_config"].erase("name_or_path");
  return root.dump(1) + '\n';
}

namespace {

// "model" or "owner/model", and perhaps "@revision".
bool is_model_name(std::string_view name) {
  const size_t at = name.find('@');
  if (at != std::string_view::npos && !is_name_part(name.substr(at + 1))) return false;
  name = name.substr(0, at);
  const size_t slash = name.find('/');
  return !name.ends_with(".json") && is_name_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name_part(name.substr(slash + 1)));
}

// The client prints where the file lies in its cache.
std::string ask_client(const std::string& name, const std::string& file, bool offline) {
  const size_t at = name.find('@');
  ChildProcess client({"hf", "download", name.substr(0, at), file, "--quiet", "--revision",
                       at == std::string::npos ? "main" : name.substr(at + 1)},
                      -1, offline ? "HF_HUB_OFFLINE=1" : "");
  const std::string missing = name + ": no such file or folder";
  if (!client.started())
    throw InputError(missing + "; a model's name needs the hf command (pip install huggingface_hub)");
  std::string path(PATH_MAX, 0);
  path.resize(client.read(path.data(), path.size()));
  if (const auto failure = client.failure())
    throw InputError(concat(missing, ", and fetching its ", file, " failed: ", *failure));
  return path.substr(0, path.find('\n'));
}

// By a model's name, its folder in the client's cache: snapshots/COMMIT.
std::map<std::string, fs::path> snapshots;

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
  if (snapshots.contains(name)) {
    // The client notes the files that a revision lacks, too.
    const fs::path snapshot = snapshots[name],
                   lacking = snapshot / "../../.no_exist" / snapshot.filename() / file;
    try {
      if (!is_at_hand(name, file) && !is_present(lacking)) ask_client(lasting_name(name), file, false);
    } catch (const InputError&) {
      if (!is_present(lacking)) throw;
    }
    return snapshot / file;
  }
  fs::path path;
  try {
    path = ask_client(name, file, true);  // so that a cached model needs no network, and never changes
  } catch (const InputError&) {
    // "runs/typo" is a mistyped path when runs/ is there, and its name should not leave the machine.
    if (is_folder(fs::path(name).parent_path())) return name;
    path = ask_client(name, file, false);
  }
  snapshots[name] = path.parent_path();
  snapshots[lasting_name(name)] = path.parent_path();
  return path;
}

bool is_at_hand(const std::string& name, const std::string& file) {
  return is_file((snapshots.contains(name) ? snapshots[name] : fs::path(name)) / file);
}

std::string lasting_name(const std::string& name) {
  if (!snapshots.contains(name)) return fs::absolute(name);
  return concat(name.substr(0, name.find('@')), "@", snapshots[name].filename().string());
}

}  // namespace dlm::tokenizer
