#include "data/tokenizer/hub.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>

#include "data/files.h"
#include "engine/error.h"

extern char** environ;

namespace dlm::tokenizer {
namespace {

namespace fs = std::filesystem;

fs::file_status status_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored);
}

// "model" or "owner/model".
bool is_model_name(std::string_view name) {
  const size_t slash = name.find('/');
  return !name.ends_with(".json") && is_name_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_name_part(name.substr(slash + 1)));
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

fs::path cache_folder() {
  const std::pair<const char*, const char*> places[] = {{"HF_HUB_CACHE", ""},
                                                        {"HUGGINGFACE_HUB_CACHE", ""},
                                                        {"HF_HOME", "/hub"},
                                                        {"XDG_CACHE_HOME", "/huggingface/hub"}};
  for (const auto& [name, rest] : places) {
    const std::string folder = variable(name);
    if (folder.starts_with("~/")) return variable("HOME") + folder.substr(1) + rest;
    if (!folder.empty()) return folder + rest;
  }
  return variable("HOME") + "/.cache/huggingface/hub";
}

std::optional<std::string> find_in_cache(std::string name, const std::string& file) {
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const fs::path model = cache_folder() / ("models--" + name);
  if (!fs::is_regular_file(status_of(model / "refs/main"))) return std::nullopt;
  const std::string reference = read_file(model / "refs/main");
  const std::string commit = reference.substr(0, reference.find_first_of("\r\n"));
  const fs::path path = model / "snapshots" / commit / file;
  return fs::is_regular_file(status_of(path)) ? std::optional(path.string()) : std::nullopt;
}

bool is_offline() {
  std::string value = variable("HF_HUB_OFFLINE");
  for (char& c : value) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return value == "1" || value == "ON" || value == "YES" || value == "TRUE";
}

// The last line that speaks of an error: the client adds hints, and old ones a traceback.
std::string complaint_in(std::FILE* log, const std::string& file) {
  std::string complaint = "the client left no " + file + " in the cache";
  if (std::fseek(log, 0, SEEK_SET) != 0) return complaint;
  for (char line[400]; std::fgets(line, sizeof line, log) != nullptr;) {
    if (std::strstr(line, "Error") != nullptr) complaint.assign(line, std::strcspn(line, "\r\n"));
  }
  return complaint;
}

// Runs `client` with its output in `log`. False if it is not installed.
bool download(const char* client, const std::string& name, const std::string& file, std::FILE* log) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, fileno(log), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, fileno(log), STDERR_FILENO);
  const char* arguments[] = {client, "download", name.c_str(), file.c_str(), "--quiet", nullptr};
  pid_t child = 0;
  const int failure = posix_spawnp(&child, client, &actions, nullptr, const_cast<char**>(arguments), environ);
  posix_spawn_file_actions_destroy(&actions);
  while (failure == 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  return failure == 0;
}

std::string fetch(const std::string& name, const std::string& file) {
  const std::string missing =
      name + (find_in_cache(name, "tokenizer.json") ? concat(": its ", file, " is not in the cache")
                                                    : ": no such file, folder or cached model");
  if (is_offline()) throw InputError(missing + ", and HF_HUB_OFFLINE is set");
  const auto close_file = [](std::FILE* stream) { std::fclose(stream); };
  const std::unique_ptr<std::FILE, decltype(close_file)> log(std::tmpfile(), close_file);
  expect(log != nullptr, "cannot create a temporary file: ", std::strerror(errno));
  if (!download("hf", name, file, log.get()) && !download("huggingface-cli", name, file, log.get())) {
    throw InputError(missing + "; fetching one needs the hf command (pip install huggingface_hub)");
  }
  if (const auto path = find_in_cache(name, file)) return *path;
  throw InputError(concat(missing, ", and fetching it failed: ", complaint_in(log.get(), file)));
}

}  // namespace

// A leading dash or dot is ruled out, so the client cannot take a name for a flag, nor the cache for a way
// out.
bool is_name_part(std::string_view part) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) || c == '_'; };
  const auto is_allowed = [&](char c) { return is_word(c) || c == '-' || c == '.'; };
  return !part.empty() && is_word(part[0]) && std::all_of(part.begin(), part.end(), is_allowed);
}

std::string locate(const std::string& name, const std::string& file) {
  if (fs::is_directory(status_of(name))) return fs::path(name) / file;
  if (fs::exists(status_of(name)) || !is_model_name(name)) return name;
  if (const auto path = find_in_cache(name, file)) return *path;
  // "runs/typo" is a mistyped path when runs/ is there, and its name should not leave the machine.
  return fs::is_directory(status_of(fs::path(name).parent_path())) ? name : fetch(name, file);
}

}  // namespace dlm::tokenizer
