#include "data/readers/columns.h"

#include <unicode/normalizer2.h>

#include <algorithm>
#include <charconv>

#include "engine/error.h"

namespace dlm {
namespace {

using Names = std::vector<std::string>;

Names choices(const ReadOptions& options) {
  Names all = options.targets;
  if (!options.source.empty()) all.push_back(options.source);
  return all;
}

std::vector<std::string_view> parts_of(std::string_view choice) {
  std::vector<std::string_view> parts;
  for (size_t plus = 0; (plus = choice.find('+')) != std::string_view::npos; choice.remove_prefix(plus + 1)) {
    parts.push_back(trimmed(choice.substr(0, plus)));
  }
  parts.push_back(trimmed(choice));
  return parts;
}

std::optional<size_t> as_number(std::string_view text) {
  size_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

// The columns that `name` may mean: those spelled so, else those that fold to it, else the one so numbered.
std::vector<size_t> matches(const Names& names, std::string_view name) {
  std::vector<size_t> exact, folded;
  if (name.empty()) return {};
  const std::string wanted = fold_name(name);
  for (size_t column = 0; column < names.size(); ++column) {
    if (names[column] == name) exact.push_back(column);
    if (fold_name(names[column]) == wanted) folded.push_back(column);
  }
  if (!exact.empty()) return exact;
  if (!folded.empty()) return folded;
  const std::optional<size_t> number = as_number(name);
  if (number && *number >= 1 && *number <= names.size()) return {*number - 1};
  return {};
}

// A name may itself hold a plus sign.
std::vector<std::string_view> parts_of(std::string_view choice, const Names& names) {
  return matches(names, choice).empty() ? parts_of(choice) : std::vector{choice};
}

std::string describe(const Names& names, bool named) {
  if (!named) return concat("there is no header, and columns go by number, 1 to ", names.size());
  constexpr size_t kMostShown = 12, kLongestShown = 60;
  std::string listed;
  for (size_t column = 0; column < std::min(names.size(), kMostShown); ++column) {
    const std::string& name = names[column];
    listed += column > 0 ? ", " : "";
    listed += name.empty() || name.size() > kLongestShown ? concat("number ", column + 1)
                                                          : concat("\"", name, "\"");
  }
  const bool has_roles =
      std::ranges::any_of(names, [](const std::string& name) { return name.ends_with(".role"); });
  return concat("the columns are ", listed, names.size() > kMostShown ? " and more" : "",
                has_roles ? "; for a chat, give --source user --target assistant" : "");
}

// The columns in which a fair share of the values have several words: not ids, labels or numbers.
std::vector<size_t> prose_columns(size_t width, std::span<const Cells> sample) {
  std::vector<int64_t> filled(width), wordy(width);
  for (const Cells& row : sample) {
    for (const auto& [column, text] : row) {
      if (column >= width || text.empty()) continue;
      ++filled[column];
      // Scripts without spaces show in their multi-byte characters.
      wordy[column] +=
          std::any_of(text.begin(), text.end(), [](unsigned char c) { return c <= ' ' || c >= 0xE0; });
    }
  }
  std::vector<size_t> prose;
  for (size_t column = 0; column < width; ++column) {
    if (wordy[column] * 4 > filled[column]) prose.push_back(column);
  }
  return prose;
}

// The columns of the text when the user chose none, or nothing when there is no plain answer.
std::vector<size_t> guess_target(const Names& names, bool named, std::span<const Cells> sample,
                                 const std::vector<size_t>& source, bool are_outputs) {
  const auto in_source = [&](size_t column) { return std::count(source.begin(), source.end(), column) > 0; };
  std::vector<size_t> others, prose = prose_columns(names.size(), sample);
  for (size_t column = 0; column < names.size(); ++column) {
    if (!in_source(column)) others.push_back(column);
  }
  std::erase_if(prose, in_source);
  if (others.size() == 1) return others;
  if (auto text = matches(names, "text"); (source.empty() || are_outputs) && text.size() == 1) return text;
  if (prose.size() == 1) return prose;
  // Two unnamed columns are as likely a pair as one text; more are sentences.
  if (!named && source.empty() && prose.size() > 2) return prose;
  return {};
}

std::string join(const Cells& row, const std::vector<size_t>& columns) {
  std::string joined;
  for (const size_t wanted : columns) {
    for (const auto& [column, text] : row) {
      if (column != wanted || text.empty()) continue;
      if (!joined.empty()) joined += ' ';
      joined += text;
    }
  }
  return joined;
}

}  // namespace

std::string fold_name(std::string_view name) {
  UErrorCode status = U_ZERO_ERROR;
  std::string folded;
  icu::Normalizer2::getNFKCCasefoldInstance(status)
      ->normalize(icu::UnicodeString::fromUTF8(name), status)
      .toUTF8String(folded);
  std::erase_if(folded, [](char c) { return c == ' ' || c == '_' || c == '-'; });
  return folded;
}

ChosenNames::ChosenNames(const ReadOptions& options) {
  for (const std::string& choice : choices(options)) {
    if (!as_number(choice)) folded_.push_back(fold_name(choice));
    for (const std::string_view part : parts_of(choice)) {
      if (part != choice && !as_number(part)) folded_.push_back(fold_name(part));
    }
  }
}

bool ChosenNames::has(std::string_view name) const {
  return std::ranges::count(folded_, fold_name(name)) > 0;
}

std::optional<std::string> ChosenNames::path_below(std::string_view key) const {
  const std::string start = fold_name(key) + ".";
  for (const std::string& name : folded_) {
    if (name.starts_with(start)) return name.substr(start.size());
  }
  return std::nullopt;
}

bool names_columns(const ReadOptions& options) {
  for (const std::string& choice : choices(options)) {
    for (const std::string_view part : parts_of(choice)) {
      if (!as_number(part)) return true;
    }
  }
  return false;
}

bool holds_columns(const Names& names, const ReadOptions& options) {
  for (const std::string& choice : choices(options)) {
    for (const std::string_view part : parts_of(choice, names)) {
      if (matches(names, part).empty()) return false;
    }
  }
  return true;
}

Columns::Columns(const Names& names, bool named, std::span<const Cells> sample, const TextStream& stream,
                 int64_t line, Reading& reading)
    : file_(stream.name()), reading_(reading) {
  const auto find = [&](const std::string& choice) {
    Joined joined;
    for (const std::string_view part : parts_of(choice, names)) {
      const std::vector<size_t> found = matches(names, part);
      if (found.empty()) stream.fail(line, concat("no column \"", part, "\"; ", describe(names, named)));
      if (found.size() > 1) {
        stream.fail(line, concat("columns ", found[0] + 1, " and ", found[1] + 1, " are both named \"", part,
                                 "\"; choose one by its number"));
      }
      joined.push_back(found[0]);
    }
    return joined;
  };
  const ReadOptions& options = reading.options();
  if (!options.source.empty()) source_ = find(options.source);
  if (!options.label.empty()) source_ = matches(names, options.label);
  const bool takes_prompt =
      options.may_be_lines && !holds_columns(names, options) && !matches(names, "prompt").empty();
  for (const std::string& choice : options.targets)
    targets_.push_back(find(takes_prompt ? "prompt" : choice));
  if (!targets_.empty()) return;

  targets_ = {guess_target(names, named, sample, source_, reading.aligned)};
  if (targets_[0].empty()) {
    stream.fail(line, concat("choose the text with --target COLUMN",
                             source_.empty() ? ", and for pairs the input with --source COLUMN" : "", "; ",
                             describe(names, named)));
  }
  if (names.size() == 1 || (reading.aligned && names[targets_[0][0]] == "text")) return;
  std::string chosen;
  for (const size_t column : targets_[0]) {
    chosen += concat(chosen.empty() ? "" : "+", names[column].empty() ? concat(column + 1) : names[column]);
  }
  reading.guess(file_, concat("taking --target ", chosen, " as the text; ", describe(names, named)));
}

void Columns::take(const Cells& row, int64_t line, std::vector<Turn> turns) const {
  if (turns.size() == 1 && turns[0].role == "user") turns.clear();
  Record record{join(row, source_), {}, std::move(turns)};
  for (const Joined& columns : targets_) {
    if (columns.size() == 1) {
      for (const auto& [column, text] : row) {
        if (column == columns[0] && !text.empty()) record.targets.push_back(text);
      }
    } else if (std::string text = join(row, columns); !text.empty()) {
      record.targets.push_back(std::move(text));
    }
  }
  if (reading_.aligned) {
    const auto is_chosen = [&](const Cell& cell) {
      return std::ranges::any_of(
          targets_, [&](const Joined& columns) { return std::ranges::count(columns, cell.column) > 0; });
    };
    if (std::ranges::none_of(row, is_chosen))
      throw InputError(concat(file_, ":", line, ": this record lacks the column of the text"));
    if (record.targets.empty()) record.targets.emplace_back();
    return reading_.take(std::move(record));
  }
  if (record.targets.empty()) return reading_.count(file_, line, "rows skipped for an empty target");
  if (!source_.empty() && record.source.empty())
    return reading_.count(file_, line, "rows skipped for an empty source");
  reading_.take(std::move(record));
}

}  // namespace dlm
