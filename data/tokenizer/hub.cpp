#include "data/tokenizer/hub.h"

#include <algorithm>
#include <cctype>
#include <climits>
#include <filesystem>

#include "data/child_process.h"
#include "data/files.h"
#include "engine/error.h"

namespace dlm::tokenizer {
namespace {

namespace fs = std::filesystem;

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
