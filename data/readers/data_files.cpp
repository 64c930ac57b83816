#include "data/readers/records.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "data/corpus/shard_folder.h"
#include "data/embeddings/embeddings.h"
#include "data/io/files.h"
#include "data/readers/reading.h"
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

// By the last word of one name that is among the `datasets` package's.
SplitName split_named(const std::string& name) {
  static const std::map<std::string, SplitName> words{
      {"train", kTrain}, {"training", kTrain}, {"validation", kValid}, {"valid", kValid},
      {"dev", kValid},   {"val", kValid},      {"test", kTest},        {"testing", kTest},
      {"eval", kTest},   {"evaluation", kTest}};
  SplitName split = kNone;
  std::string word;
  for (const char letter : lower_case(name) + "/") {
    if ((letter >= 'a' && letter <= 'z') || (letter & 0x80) != 0) {
      word += letter;
    } else if (const auto found = words.find(std::exchange(word, {})); found != words.end()) {
      split = found->second;
    }
  }
  return split;
}

// What the hub, the `datasets` package, Spark and Windows put beside data, and recipes.
bool is_metadata(const fs::path& path) {
  static const std::set<std::string> names{"dataset_infos.json", "dataset_info.json", "dataset_dict.json",
                                           "state.json",         "dummy_data.zip",    "thumbs.db",
                                           "desktop.ini"};
  const std::string name = lower_case(path.filename()), extension = path.extension();
  return names.contains(name) || extension == ".lock" || extension == ".crc" || extension == ".toml" ||
         (name.starts_with("cache-") && extension == ".arrow") ||
         (name.starts_with('_') && extension.empty());
}

// A run, even one that was killed as it began; a table; or shards.
bool was_written_by_dlm(const fs::path& folder) {
  const auto holds = [&](const char* name) { return is_present(folder / name); };
  return (holds("tokenizer.json") && (holds("recipe.toml") || holds(".lock") || holds(kTableFile))) ||
         holds(kShardManifest);
}

// The YAML at the head of a hub's README.md, as far as it speaks of files.
struct Card {
  struct Files {
    std::optional<std::string> split;
    std::vector<std::string> patterns;
  };
  std::set<std::string> configurations;
  std::vector<Files> files{1};
};

std::optional<Card> read_card(Input& readme) {
  std::string_view rest = readme.peek(kSampleBytes);
  if (!trimmed(take_line(rest)).starts_with("---")) return std::nullopt;
  std::string yaml(rest.substr(0, rest.find("\n---"))), key;
  std::erase_if(yaml, [](char letter) { return letter == '"' || letter == '\''; });
  std::ranges::replace_if(
      yaml, [](char letter) { return std::strchr("{}[],", letter) != nullptr; }, '\n');
  Card card;
  for (rest = yaml; !rest.empty();) {
    std::string_view value = take_line(rest);
    value = value.substr(0, value.find(" #"));
    value.remove_prefix(std::min(value.find_first_not_of(" -"), value.size()));
    if (const size_t colon = value.find(':'); colon != std::string_view::npos) {
      key = value.substr(0, colon);
      value.remove_prefix(colon + 1);
      const Card::Files& last = card.files.back();
      if (key == "split" ? last.split.has_value() : key != "path" || !last.patterns.empty())
        card.files.emplace_back();
    }
    if (value = trimmed(value); value.empty()) continue;
    if (key == "config_name") card.configurations.emplace(value);
    if (key == "split") card.files.back().split = value;
    if (key == "path") card.files.back().patterns.emplace_back(value);
  }
  return card;
}

// Which split a file is of, by the cards that were found or else by its names.
class SplitNames {
 public:
  void add(const std::string& folder, const Card& card) {
    for (const auto& [name, patterns] : card.files) {
      for (std::string pattern : patterns) {
        for (size_t at = 0; (at = pattern.find("**/")) != std::string::npos;) pattern.replace(at, 3, "*");
        rules_.push_back({folder, fs::path(pattern).lexically_normal(), split_named(name.value_or(""))});
      }
    }
  }

  // `name` is the part of `path` that counts. The name nearest to the file decides, except that "train" among
  // other words, as in test/train_ride.txt, does not overrule a folder that is called as a held-out split.
  SplitName of(const std::string& path, const fs::path& name) {
    SplitName split = kNone;
    for (const Rule& rule : rules_) {
      if (path.starts_with(rule.folder) && fnmatch(rule.pattern.c_str(), &path[rule.folder.size()], 0) == 0)
        split = std::max(split, rule.split);
    }
    if (split != kNone) return split;
    bool is_held_out = false;
    std::string prefix, outer;
    for (const std::string part : name) {
      const SplitName own = divided_.contains(prefix += part + "/") ? kNone : split_named(part);
      const bool is_one_word = part.find_first_of("_- ") == std::string::npos;
      if (own == kTrain && is_held_out && !is_one_word) {
        overruled = path;
      } else if (own != kNone) {
        if (!outer.empty() && inner_.try_emplace(outer, own).first->second != own)
          is_stale |= divided_.insert(outer).second;
        split = own;
        outer = is_one_word ? "" : prefix;
        is_held_out = own != kTrain && (is_one_word || is_held_out);
      }
    }
    return split;
  }

  bool is_stale = false;  // whether it has learnt something that may change an earlier answer
  std::string overruled;  // a file that the exception kept from training

 private:
  struct Rule {
    std::string folder, pattern;
    SplitName split;
  };
  std::vector<Rule> rules_;
  // A name such as training_data says nothing of the files in it, once it is seen to hold two splits.
  std::map<std::string, SplitName> inner_;
  std::set<std::string> divided_;
};

// Files that are numbered as in train-00001-of-00003.parquet, from 0 or from 1.
class Shards {
 public:
  void add(const std::string& path) {
    constexpr const char* kDigits = "0123456789";
    const size_t of = path.rfind("-of-0");
    if (of == std::string::npos || path.find('/', of) != std::string::npos) return;
    const size_t start = path.find_last_not_of(kDigits, of - 1) + 1, width = of - start;
    if (width > 0 && width < 10)
      numbers_[{path.substr(0, start), width, std::atoi(&path[of + 4])}].insert(std::atoi(&path[start]));
  }

  void expect_all() const {
    for (const auto& [series, numbers] : numbers_) {
      const auto& [stem, width, count] = series;
      if (std::ssize(numbers) >= count) continue;
      int missing = numbers.contains(count) ? 1 : 0;
      while (numbers.contains(missing)) ++missing;
      throw InputError(
          fmt::format("{}{:0{}}-of-{:0{}} is missing; fetch it, or give the files that you have by name",
                      stem, missing, width, count, width));
    }
  }

 private:
  std::map<std::tuple<std::string, size_t, int>, std::set<int>> numbers_;
};

// The split of a member of an archive, or nothing if it is no data.
using Kind = std::optional<SplitName>;

// A file, or all the members of one kind in an archive, which may have millions.
struct Entry {
  std::string path, member;                         // the first
  std::function<Kind(const std::string&)> kind_of;  // of any member
  Kind kind;
  bool is_given = false;    // by its own path
  bool is_crowded = false;  // among others in its folder or on the command line
  int64_t files = 1;
  Kind split = kind;  // the one that it serves as

  std::string name() const { return member.empty() ? path : concat(path, "/", member); }
};

class Listing {
 public:
  Listing(const std::vector<std::string>& paths, Notice notice) : notice_(std::move(notice)) {
    if (paths.empty()) throw InputError("no data files were given");
    add_all(paths);
    if (names_->is_stale) add_all(paths);
    shards_.expect_all();
    for (const auto& [what, skipped] : skipped_) say(skipped.first, what + " skipped", skipped.second);
    if (entries_.empty()) throw InputError(concat(paths[0], ": there is no text to read"));
  }

  int64_t count(SplitName split) const {
    return count_if([&](const Entry& entry) { return entry.split == split; });
  }

  // An entry that a folder or an archive holds beside its training split is of no split, and may be their
  // union.
  void give_unnamed_to_training() {
    const auto is_loose = [](const Entry& entry) { return entry.split == kNone && !entry.is_given; };
    if (count(kTrain) == 0 && !names_->overruled.empty()) {
      throw InputError(
          names_->overruled +
          ": this is named for training, inside a held-out split; give the folder that holds it");
    }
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
      const auto kind_of = entry->kind_of;
      std::map<Kind, bool> wanted;
      bool is_read = false;
      do {
        is_read |= wanted[entry->kind] = entry->kind && is_wanted(*entry);
      } while (++entry != entries_.end() && !entry->member.empty() && entry->path == file.path);
      // Only a nested archive has kinds that were not listed. It gives its training split.
      file.skips = [wanted, kind_of](const std::string& member) {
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
    return std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.split == split; })->name();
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

  void add_all(const std::vector<std::string>& paths) {
    entries_.clear();
    skipped_.clear();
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
  }

  void add_file(const std::string& path, const std::string& name, bool is_given, bool is_crowded) {
    const auto kind_of = [path, name, names = names_](const std::string& member) {
      if (is_metadata(member) || describes_its_folder(member)) return Kind();
      return Kind(names->of(concat(path, "/", member), concat(name, "/", member)));
    };
    std::map<Kind, Entry> kinds;
    const auto add_member = [&](const std::string& member, Input& content) {
      const Kind kind = kind_of(member);
      ++kinds.try_emplace(kind, Entry{path, member, kind_of, kind, false, is_crowded, 0}).first->second.files;
      if (kind) shards_.add(content.name);
      if (const auto card = fs::path(member).filename() == "README.md" ? read_card(content) : std::nullopt) {
        names_->add(fs::path(content.name).remove_filename(), *card);
        names_->is_stale = true;  // the card speaks of the members before it too
      }
    };
    if (is_file(path)) for_each_member(path, add_member);
    if (!is_given) shards_.add(path);
    if (kinds.empty()) entries_.push_back({path, "", kind_of, names_->of(path, name), is_given, is_crowded});
    for (const auto& [kind, entry] : kinds) entries_.push_back(entry);
  }

  // Whether the folder has a hub's data set card. Refuses one of several configurations, which are different
  // data.
  bool add_card(const fs::path& folder) {
    if (!is_file(folder / "README.md")) return false;
    const std::string text = read_file(folder / "README.md");
    Input readme("", reader_of(text), nullptr);
    const std::optional<Card> card = read_card(readme);
    if (!card) return false;
    names_->add(folder / "", *card);
    std::vector<fs::path> own;
    for (const std::string& name : card->configurations) {
      if (is_folder(folder / name) && split_named(name) == kNone) own.push_back(folder / name);
    }
    if (own.size() < 2) return true;
    throw InputError(concat(folder.string(), ": this data set has ", own.size(),
                            " configurations; give the folder of one, such as \"", own[0].string(), "\""));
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
    const bool is_from_hub = add_card(folder);
    for (const std::string& own : names) {
      const fs::path path = folder / own;
      if (describes_its_folder(own)) {
        skip(path, "hidden, README and licence files");
      } else if (fs::is_directory(fs::symlink_status(path, error))) {
        add_folder(path, concat(name, "/", own), is_crowded);
      } else if (is_metadata(path) || (is_from_hub && path.extension() == ".py")) {
        skip(path, "files of metadata");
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
  std::shared_ptr<SplitNames> names_ =
      std::make_shared<SplitNames>();  // the files that are handed out ask it too
  Shards shards_;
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
