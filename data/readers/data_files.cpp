#include "data/readers/records.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <set>

#include "data/corpus/shard_folder.h"
#include "data/embeddings/embeddings.h"
#include "data/io/files.h"
#include "engine/error.h"

namespace dlm {
namespace {

namespace fs = std::filesystem;
using enum SplitName;

constexpr size_t kManyFiles = 10;  // so many named at once are a folder, expanded by the shell

std::string lower_case(std::string text) {
  for (char& letter : text) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter + 32) : letter;
  return text;
}

// By the first word of the path that is one of the `datasets` package's, so a folder's name comes before a
// file's.
SplitName split_named(const std::string& path) {
  static const std::map<std::string, SplitName> words{
      {"train", kTrain}, {"training", kTrain}, {"validation", kValid}, {"valid", kValid},
      {"dev", kValid},   {"val", kValid},      {"test", kTest},        {"testing", kTest},
      {"eval", kTest},   {"evaluation", kTest}};
  std::string word;
  for (const char letter : lower_case(path) + "/") {
    if ((letter >= 'a' && letter <= 'z') || (letter & 0x80) != 0) {
      word += letter;
      continue;
    }
    if (words.contains(word)) return words.at(word);
    word.clear();
  }
  return kNone;
}

bool describes_its_folder(const fs::path& path) {
  const std::string name = path.filename(), stem = lower_case(path.stem());
  return name.starts_with('.') || name == "__MACOSX" || stem == "readme" || stem == "license" ||
         stem == "licence";
}

// What the hub, the `datasets` package and Spark put beside data, and recipes.
bool is_metadata(const fs::path& path) {
  static const std::set<std::string> names{"dataset_infos.json", "dataset_info.json", "dataset_dict.json",
                                           "state.json",         "dummy_data.zip",    "_SUCCESS"};
  const std::string name = path.filename(), extension = path.extension();
  return names.contains(name) || extension == ".lock" || extension == ".crc" || extension == ".toml" ||
         (name.starts_with("cache-") && extension == ".arrow");
}

// A run, even one that was killed as it began; a table; or shards.
bool was_written_by_dlm(const fs::path& folder) {
  const auto holds = [&](const char* name) { return is_present(folder / name); };
  return (holds("tokenizer.json") && (holds("recipe.toml") || holds(".lock") || holds(kTableFile))) ||
         is_shard_folder(folder);
}

// Whether the folder has a hub's data set card. Refuses one of several configurations, which are different
// data.
bool check_card(const fs::path& folder) {
  constexpr std::string_view kKey = "config_name: ";
  if (!is_file(folder / "README.md")) return false;
  std::ifstream card(folder / "README.md");
  std::string line;
  if (!std::getline(card, line) || !line.starts_with("---")) return false;
  std::set<std::string> configurations;
  while (std::getline(card, line) && !line.starts_with("---")) {
    std::erase_if(line, [](char letter) { return letter == '\r' || letter == '"' || letter == '\''; });
    const size_t key = line.find(kKey);
    if (key == std::string::npos) continue;
    const fs::path own = folder / line.substr(key + kKey.size());
    if (is_folder(own) && split_named(own.filename()) == kNone) configurations.insert(own);
  }
  if (configurations.size() < 2) return true;
  throw InputError(concat(folder.string(), ": this data set has ", configurations.size(),
                          " configurations; give the folder of one, such as ", *configurations.begin()));
}

// The split that a member of an archive names, or nothing if it is no data.
using Kind = std::optional<SplitName>;

Kind kind_of(const std::string& member) {
  return is_metadata(member) || describes_its_folder(member) ? Kind() : split_named(member);
}

// A file, or all the members of one kind in an archive, which may have millions.
struct Entry {
  std::string path, member;  // the first
  SplitName split = kNone;
  bool is_given = false;    // by its own path
  bool is_crowded = false;  // among others in its folder or on the command line
  bool is_data = true;
  int64_t files = 1;

  std::string name() const { return member.empty() ? path : concat(path, "/", member); }
};

class Listing {
 public:
  Listing(const std::vector<std::string>& paths, Notice notice) : notice_(std::move(notice)) {
    if (paths.empty()) throw InputError("no data files were given");
    const bool many = paths.size() >= kManyFiles;
    for (const std::string& path : paths) {
      const std::string name = (fs::path(path) / "").parent_path().filename();
      if (!is_folder(path)) {
        add_file(path, name, true, many);
      } else if (paths.size() == 1 && was_written_by_dlm(path)) {
        throw InputError(concat(path, ": dlm wrote this folder, and it holds no text to read"));
      } else {
        add_folder(path, paths.size() > 1 ? name : "", many);
      }
    }
    for (const auto& [what, skipped] : skipped_) say(skipped.first, what + " skipped", skipped.second);
    if (entries_.empty()) throw InputError(concat(paths[0], ": there is no text to read"));
  }

  int64_t count(SplitName split) const {
    return count_if([&](const Entry& entry) { return entry.is_data && entry.split == split; });
  }

  // An entry that a folder or an archive holds beside its training split is of no split, and may be their
  // union.
  void give_unnamed_to_training() {
    const auto is_loose = [](const Entry& entry) {
      return entry.is_data && entry.split == kNone && !entry.is_given;
    };
    const int64_t held_out = count(kValid) + count(kTest), named = count(kTrain) + held_out;
    const bool is_divided = held_out > 0 && named > held_out;
    if (is_divided && count_if(is_loose) > named) {
      throw InputError(concat(std::ranges::find_if(entries_, is_loose)->name(),
                              ": most files here have no split's name, and ", first_of(kTrain),
                              " has; move them into folders named train, valid and test"));
    }
    for (Entry& entry : entries_) {
      if (entry.split == kNone && !(is_divided && is_loose(entry))) entry.split = kTrain;
    }
  }

  template <class Test>
  std::vector<DataFile> files_where(const Test& is_wanted) const {
    // Train, valid and test, with one file each, are no crowd.
    const bool has_crowd = std::max({count(kNone), count(kTrain), count(kValid), count(kTest)}) > 1;
    std::vector<DataFile> files;
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      DataFile file{entry->path, entry->is_crowded && has_crowd};
      std::map<Kind, bool> wanted;
      bool is_read = false;
      do {
        is_read |= wanted[kind_of(entry->member)] = entry->is_data && is_wanted(*entry);
      } while (++entry != entries_.end() && !entry->member.empty() && entry->path == file.path);
      // Only a nested archive has kinds that were not listed. It gives its training split.
      file.skips = [wanted](const std::string& member) {
        const Kind kind = kind_of(member);
        return !(wanted.contains(kind) ? wanted.at(kind) : kind == kTrain);
      };
      if (is_read) files.push_back(std::move(file));
    }
    return files;
  }

  std::vector<DataFile> files_of(SplitName split) const {
    return files_where([split](const Entry& entry) { return entry.split == split; });
  }

  void tell(SplitName split, const std::string& what) const {
    if (count(split) > 0) say(first_of(split), what, count(split));
  }

  std::string first_of(SplitName split) const {
    return std::ranges::find_if(entries_,
                                [&](const Entry& entry) { return entry.is_data && entry.split == split; })
        ->name();
  }

 private:
  int64_t count_if(const std::function<bool(const Entry&)>& counts) const {
    int64_t files = 0;
    for (const Entry& entry : entries_) files += counts(entry) ? entry.files : 0;
    return files;
  }

  void say(const std::string& first, const std::string& what, int64_t times) const {
    if (notice_) notice_(concat(first, ": ", what, ": ", times, times > 1 ? ", the first here" : ""));
  }

  void skip(const std::string& path, const std::string& what) {
    ++skipped_.try_emplace(what, path, 0).first->second.second;
  }

  void add_file(const std::string& path, const std::string& name, bool is_given, bool is_crowded) {
    const SplitName split = split_named(name);
    std::map<Kind, Entry> kinds;
    size_t members = 0;
    const auto add_member = [&](const std::string& member) {
      const Kind kind = kind_of(member);
      ++kinds
            .try_emplace(kind,
                         Entry{path, member, kind.value_or(kNone), false, is_crowded, kind.has_value(), 0})
            .first->second.files;
      ++members;
    };
    if (is_file(path)) for_each_member(path, add_member);
    if (members == 0) entries_.push_back({path, "", split, is_given, is_crowded});
    for (auto& [kind, entry] : kinds) {
      // A name such as train-and-test.zip gives way to the names inside it, unless those are a crowd's.
      if (entry.split == kNone || (split != kNone && members >= kManyFiles)) entry.split = split;
      entries_.push_back(entry);
    }
  }

  // In the order of the names' bytes, which every system agrees on.
  void add_folder(const fs::path& folder, const std::string& name, bool is_crowded) {
    if (was_written_by_dlm(folder)) return skip(folder, "folders of runs, tables and shards");
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
      names.push_back(entry->path().filename());
    if (error) throw InputError(concat(folder.string(), ": cannot read: ", error.message()));
    std::ranges::sort(names);
    is_crowded |= names.size() > 1;
    const bool is_from_hub = check_card(folder);
    for (const std::string& own : names) {
      const fs::path path = folder / own;
      if (describes_its_folder(path)) {
        skip(path, "hidden, README and licence files");
      } else if (is_metadata(path) || (is_from_hub && path.extension() == ".py")) {
        skip(path, "files of metadata");
      } else if (fs::is_directory(fs::symlink_status(path, error))) {
        add_folder(path, concat(name, "/", own), is_crowded);
      } else if (!is_file(path)) {
        skip(path, "special files, broken links and links to folders");
      } else if (is_output(path)) {
        skip(path, "logs, and files that dlm wrote");
      } else {
        add_file(path, concat(name, "/", own), false, is_crowded);
      }
    }
  }

  Notice notice_;
  std::vector<Entry> entries_;
  std::map<std::string, std::pair<std::string, int64_t>> skipped_;  // the first of each kind, and how many
};

}  // namespace

TrainingFiles training_files(const std::vector<std::string>& paths, const Notice& notice) {
  Listing listing(paths, notice);
  listing.give_unnamed_to_training();
  if (listing.count(kTrain) == 0) {  // then the user has chosen to train on a held-out split
    if (listing.count(kValid) > 0 && listing.count(kTest) > 0) {
      throw InputError(concat(
          listing.first_of(kValid), " and ", listing.first_of(kTest),
          " are named as validation and test splits, and there is no training split; give one of them"));
    }
    return {listing.files_where([](const Entry&) { return true; }), {}};
  }
  listing.tell(kValid, "files of the validation split, which are not trained on");
  listing.tell(kTest, "files of the test split, which are not trained on");
  listing.tell(kNone, "files of no split skipped");
  return {listing.files_of(kTrain), listing.files_of(kValid)};
}

std::vector<DataFile> held_out_files(const std::vector<std::string>& paths, SplitName preferred,
                                     const Notice& notice) {
  const Listing listing(paths, notice);
  const SplitName split = listing.count(preferred) > 0 ? preferred : preferred == kTest ? kValid : kTest;
  const bool chooses = listing.count(split) > 0;
  const auto is_wanted = [&](const Entry& entry) {
    return !chooses || entry.split == split || (entry.split == kNone && entry.is_given);
  };
  if (chooses && !listing.files_where(std::not_fn(is_wanted)).empty())
    listing.tell(split, concat("the other splits are left out; files of the ",
                               split == kTest ? "test" : "validation", " split"));
  return listing.files_where(is_wanted);
}

}  // namespace dlm
