#include "eval/saved.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "data/io/files.h"
#include "data/io/json.h"
#include "data/io/stable_hash.h"
#include "data/readers/text_stream.h"
#include "engine/error.h"

namespace dlm {
namespace {

// What a terminal is shown in place of the breaks.
constexpr std::string_view kSpellings[][2] = {{"\\n", "\n"}, {"\\x0d", "\r"}};

std::string with_breaks(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    size_t size = 1;
    std::string_view meaning = text.substr(0, 1);
    for (const auto& [spelling, character] : kSpellings) {
      if (text.starts_with(spelling)) std::tie(size, meaning) = std::pair(spelling.size(), character);
    }
    result += meaning;
    text.remove_prefix(size);
  }
  return result;
}

// A file's records, empty ones included.
struct SavedTexts {
  std::vector<Record> records;
  bool are_lines = false;  // of plain text
};

// A folder gives its test split, as it does to `dlm eval`.
SavedTexts read_saved_texts(const std::string& path, const ReadOptions& options, const Notice& notice) {
  SavedTexts saved;
  const auto take = [&saved](Record record, bool is_line) {
    saved.records.push_back(std::move(record));
    saved.are_lines = is_line;
  };
  for (const DataFile& file :
       is_folder(path) ? held_out_files({path}, SplitName::kTest, notice) : std::vector<DataFile>{{path}})
    read_aligned(file.path, options, notice, take);
  return saved;
}

// Drops each answer that the next record has as its history.
void keep_last_answers(SavedTexts& file) {
  std::vector<Record> kept;
  for (Record& record : file.records) {
    const size_t asked = kept.empty() ? SIZE_MAX : std::max<size_t>(kept.back().turns.size(), 1);
    if (asked < record.turns.size() && record.source.starts_with(kept.back().source) &&
        record.turns[asked].text == kept.back().targets.front())
      kept.pop_back();
    kept.push_back(std::move(record));
  }
  file.records = std::move(kept);
}

// `dlm sample --input` spells a line break as \n, and leaves a backslash as it is. If that is what the plain
// lines among these files hold, then all their texts are read so, which keeps equal texts equal. Returns
// whether they were. Other backslashes, as in LaTeX, speak against it, unless texts that could hold real
// breaks do.
bool restore_line_breaks(std::span<SavedTexts* const> files) {
  bool are_spelt = false, are_real = false, has_other_backslashes = false;
  const auto for_each_text = [&files](const auto& visit) {
    for (SavedTexts* file : files) {
      for (Record& record : file->records) {
        visit(record.source, *file);
        for (std::string& text : record.targets) visit(text, *file);
      }
    }
  };
  for_each_text([&](const std::string& text, const SavedTexts& file) {
    const std::string restored = with_breaks(text);
    are_spelt = are_spelt || (file.are_lines && restored != text);
    are_real = are_real || text.find('\n') != std::string::npos;
    has_other_backslashes = has_other_backslashes || restored.find('\\') != std::string::npos;
  });
  if (!are_spelt || (has_other_backslashes && !are_real)) return false;
  for_each_text([](std::string& text, const SavedTexts&) { text = with_breaks(text); });
  return true;
}

using Texts = std::vector<std::string>;

bool is_blank(const std::string& text) { return trimmed(text).empty(); }

struct System {
  std::string setting;
  bool are_lines = false;
  Texts texts;
};

std::vector<System> systems_in(const SavedTexts& file, const std::string& path, bool are_programs) {
  std::vector<System> systems;
  for (const Record& record : file.records) {
    if (record.targets.size() != 1)
      throw InputError(concat(path, ": a row holds ", record.targets.size(), " texts, not one"));
    auto system = std::ranges::find(systems, record.source, &System::setting);
    if (system == systems.end()) system = systems.insert(system, {record.source, file.are_lines});
    system->texts.push_back(are_programs && file.are_lines ? program_from_line(record.targets[0])
                                                           : record.targets[0]);
  }
  if (systems.empty()) throw InputError(concat(path, ": no text to score"));
  return systems;
}

// The count that the texts come to if each example has as many, or 0. Blank lines at the end of plain text
// are dropped if the count would not divide, or if the others are one for each example.
size_t count_for(size_t examples, const System& system) {
  const Texts& texts = system.texts;
  const auto filled =
      static_cast<size_t>(std::find_if_not(texts.rbegin(), texts.rend(), is_blank).base() - texts.begin());
  if ((filled > examples || !system.are_lines) && texts.size() % examples == 0) return texts.size();
  const size_t count = std::max<size_t>(1, (filled + examples - 1) / examples) * examples;
  return count <= texts.size() ? count : 0;
}

class SavedGrader {
 public:
  SavedGrader(const SavedFiles& files, const MetricOptions& metrics, const SandboxOptions& sandbox,
              const Notice& notice)
      : files_(files), metrics_(metrics), sandbox_(sandbox), notice_(notice) {}

  GradedSystems grade() {
    const std::vector<System> systems = read();
    std::vector<Record> pairs;
    pairs.reserve(references_.size());
    for (const Texts& alternatives : references_) pairs.push_back({"", alternatives});
    const Grader grader(files_.are_programs ? Grader::kPython : Grader::kText, pairs, metrics_, sandbox_);
    const auto scores_of = [&](const Texts& texts, std::vector<Verdict>* verdicts = nullptr) {
      std::vector<Score> scores = grader(texts, verdicts);
      for (Score& score : scores) {
        if (score.statistics.examples() > 0) score.basis += fmt::format(", references {:016x}", hash_);
      }
      return scores;
    };
    const std::vector<Score> baseline = scores_of(baseline_), copied = scores_of(sources_);
    GradedSystems graded;
    for (const auto& [setting, are_lines, texts] : systems) {
      graded.settings.push_back(setting);
      Graded& result = graded.results.emplace_back(Graded{facts_of(texts)});
      result.sheet.add(scores_of(texts, &result.verdicts), copied, baseline);
    }
    if (systems.size() == 1 && graded.results.front().sheet.entries.empty())
      throw InputError(files_.hypotheses +
                       (references_.empty() ? ": diversity is undefined, since most texts have under 4 words"
                                            : ": these texts are too short to score"));
    return graded;
  }

 private:
  std::vector<System> read() {
    ReadOptions written{.label = "setting"};
    if (files_.field) written.targets = {*files_.field};
    SavedTexts hypotheses = read_saved_texts(files_.hypotheses, written, notice_), baseline;
    if (files_.baseline) baseline = read_saved_texts(*files_.baseline, written, notice_);
    std::vector<SavedTexts> references;
    references.reserve(files_.references.size());
    std::vector<SavedTexts*> all{&hypotheses, &baseline};
    for (const std::string& path : files_.references)
      all.push_back(&references.emplace_back(
          read_saved_texts(path, {files_.source_column, files_.reference_columns}, notice_)));
    // `dlm sample` answers a chat once. `dlm eval`, whose outputs have a setting, gives each of its answers.
    if (!hypotheses.records.empty() && hypotheses.records.front().source.empty())
      std::ranges::for_each(references, keep_last_answers);
    if (!files_.are_programs && restore_line_breaks(all))
      notice_("reading \\n as a line break, as dlm sample --input spells it");

    std::vector<System> systems = systems_in(hypotheses, files_.hypotheses, files_.are_programs);
    if (references.empty()) return systems;
    add_references(references, systems.front());
    for (System& system : systems) align(system, files_.hypotheses);
    if (files_.baseline) {
      std::vector<System> others = systems_in(baseline, *files_.baseline, files_.are_programs);
      if (others.size() > 1)
        throw InputError(
            concat(*files_.baseline, ": holds ", others.size(), " settings, and a baseline is one"));
      align(others.front(), *files_.baseline);
      baseline_ = others.front().texts;
    }
    if (!files_.source_column.empty() && !files_.are_programs) {
      for (const Record& record : references.front().records)
        sources_.emplace_back(field_text(record.source));
      sources_.resize(references_.size());
      if (std::ranges::all_of(sources_, is_blank))
        throw InputError(
            concat(files_.references.front(), ": no source in a column named ", files_.source_column));
    }
    check_references();
    return systems;
  }

  void add_references(const std::vector<SavedTexts>& files, const System& system) {
    size_t fewest = SIZE_MAX;
    for (const SavedTexts& file : files) {
      fewest = std::min(fewest, file.records.size());
      for (size_t i = 0; i < file.records.size(); ++i) {
        for (const std::string& text : file.records[i].targets) {
          if (is_blank(text)) continue;
          references_.resize(std::max(references_.size(), i + 1));
          references_[i].emplace_back(files_.reference_columns.empty() ? text : field_text(text));
        }
      }
    }
    if (references_.empty())
      throw InputError(concat(files_.references.front(), ": every reference is empty"));
    for (size_t i = 0; i < files.size(); ++i) {
      if (files[i].records.size() >= references_.size()) continue;
      throw InputError(concat(files_.references[i], " has ", files[i].records.size(),
                              " references but another file has ", references_.size(),
                              ": they must agree line for line"));
    }
    while (fewest > references_.size() && count_for(fewest, system) == 0) --fewest;  // blank lines at the end
    references_.resize(fewest);
  }

  void align(System& system, const std::string& path) const {
    Texts& texts = system.texts;
    const size_t examples = references_.size(), count = count_for(examples, system);
    if (count == 0) {
      throw InputError(concat(files_.references.front(), " has ", examples, " references but ", path, " has ",
                              texts.size(), " texts: they must agree line for line"));
    }
    if (count > examples)
      notice_(
          concat(path, ": taking each ", count / examples, " texts in a row as samples for one reference"));
    texts.resize(count);
  }

  void check_references() {
    for (size_t i = 0; i < references_.size(); ++i) {
      if (files_.are_programs && (references_[i].size() != 1 || !expected_number(references_[i].front()))) {
        throw InputError(
            concat(files_.references.front(), ": answer ", i + 1, " is not one number, alone or after ####"));
      }
      unreferenced_ += references_[i].empty();
      hash_ = hash_after(hash_, json_line({"", references_[i]}));
    }
    if (unreferenced_ == 0) return;
    notice_(concat(unreferenced_, " of ", references_.size(),
                   " texts have no reference, and are left out of BLEU and ROUGE"));
  }

  JsonLine facts_of(const Texts& texts) const {
    const int64_t samples = std::ssize(texts) / std::max<int64_t>(1, std::ssize(references_));
    JsonLine line = JsonLine()
                        .integer("count", std::ssize(texts) - unreferenced_ * samples)
                        .integer("empty_texts", std::ranges::count_if(texts, is_blank));
    if (!references_.empty())
      line.integer("without_reference", unreferenced_).text("references_hash", fmt::format("{:016x}", hash_));
    return line;
  }

  const SavedFiles& files_;
  const MetricOptions& metrics_;
  const SandboxOptions& sandbox_;
  const Notice& notice_;
  std::vector<Texts> references_;  // each text's alternatives
  Texts sources_, baseline_;
  int64_t unreferenced_ = 0;
  uint64_t hash_ = 0;
};

}  // namespace

const FileKind kOutputsFile{"a file that --outputs wrote", [](std::string_view bytes) {
                              return lines_have_keys(bytes, {"text", "setting"}, {"source", "references"});
                            }};
const bool is_no_data = add_output_kind(kOutputsFile);

std::string output_lines(const std::vector<std::string>& texts, int64_t setting,
                         std::span<const Record> pairs) {
  std::string lines;
  for (size_t i = 0; i < texts.size(); ++i) {
    nlohmann::ordered_json line = {{"text", texts[i]}, {"setting", setting}};
    if (!pairs.empty()) line.update({{"source", pairs[i].source}, {"references", pairs[i].targets}});
    lines += line.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) + '\n';
  }
  return lines;
}

std::string program_from_line(std::string_view line) {
  std::string program;
  std::string_view closer;  // of the string or comment that is open
  while (!line.empty()) {
    const bool in_short_string = closer.size() == 1, is_break = line.starts_with("\\n") && !in_short_string;
    size_t size = 1;
    if (!closer.empty() && line.starts_with(closer)) {
      size = std::exchange(closer, {}).size();
    } else if (is_break || (line[0] == '\\' && !closer.empty() && closer != "\\n")) {
      size = std::min<size_t>(2, line.size());
    } else if (closer.empty() && line[0] == '#') {
      closer = "\\n";
    } else if (closer.empty() && (line[0] == '"' || line[0] == '\'')) {
      size = line.starts_with(std::string(3, line[0])) ? 3 : 1;
      closer = line.substr(0, size);
    }
    program += is_break ? "\n" : line.substr(0, size);
    line.remove_prefix(size);
  }
  return program;
}

GradedSystems grade_saved(const SavedFiles& files, const MetricOptions& metrics,
                          const SandboxOptions& sandbox, const Notice& notice) {
  return SavedGrader(files, metrics, sandbox, notice).grade();
}

}  // namespace dlm
