// JSON records, as rows of named columns. Only a few are in memory at a time.
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "data/readers/chats.h"
#include "data/readers/columns.h"
#include "data/readers/json_layout.h"

namespace dlm {
namespace {

constexpr size_t kSampleRecords = 1000;

// Numbers the keys of a file in the order they first appear.
class Keys {
 public:
  // A key that another record spelled in another letter case is the same column.
  Cells cells_of(Flat&& flat) {
    Cells cells;
    const size_t known = names_.size();
    for (auto& [name, text] : flat.values) {
      auto found = by_spelling_.find(name);
      if (found == by_spelling_.end()) {
        if (by_spelling_.size() >= kMostColumns) continue;
        size_t column = by_folded_name_.try_emplace(fold_name(name), names_.size()).first->second;
        if (column >= known) {
          column = names_.size();
          names_.push_back(name);
        }
        found = by_spelling_.emplace(name, column).first;
      }
      cells.push_back({found->second, std::move(text)});
    }
    return cells;
  }

  const std::vector<std::string>& names() const { return names_; }

 private:
  std::vector<std::string> names_;
  std::unordered_map<std::string, size_t> by_spelling_, by_folded_name_;
};

}  // namespace

void read_json(TextStream& stream, JsonLayout layout, Reading& reading) {
  Keys keys;
  Chats chats(stream, reading);
  std::optional<Columns> columns;
  std::vector<Cells> sample;
  std::vector<int64_t> lines;
  size_t bytes = 0;
  bool named = false;
  const auto choose_columns = [&] {
    if (keys.names().empty()) stream.fail(lines[0], "the records have no keys");
    columns.emplace(keys.names(), named, sample, stream, lines[0], reading);
    for (size_t i = 0; i < sample.size(); ++i) columns->take(sample[i], lines[i]);
  };
  const auto take_row = [&](Flat row) {
    const int64_t line = row.line;
    for (auto& [name, text] : row.values) {
      if (const std::string_view inner = trimmed(text); !reading.aligned && inner.size() < text.size())
        text = std::string(inner);
    }
    if (columns) return columns->take(keys.cells_of(std::move(row)), line);
    lines.push_back(line);
    sample.push_back(keys.cells_of(std::move(row)));
  };
  for_each_json_record(stream, layout, reading.options(), [&](Flat record) {
    named |= record.named;
    bytes += record.bytes;
    chats.divide(std::move(record), take_row);
    if (!columns && (sample.size() >= kSampleRecords || bytes >= kSampleBytes)) choose_columns();
  });
  if (sample.empty()) return reading.count(stream.name(), 0, "empty files skipped");
  if (!columns) choose_columns();
}

bool looks_like_json(std::string_view sample, const ReadOptions& options) {
  const bool may_go_on = sample.size() >= kSampleBytes && !options.first_release;
  sample = trimmed(sample);
  if (sample.starts_with('[') && trimmed(sample.substr(1)).starts_with('{'))
    sample = trimmed(sample.substr(1));
  return (sample.starts_with('{') || sample.starts_with("[\"")) &&
         (first_json_value(sample) || (may_go_on && is_cut_off_json(sample)));
}

bool is_json_with_columns(std::string_view line, const ReadOptions& options) {
  const std::optional<Flat> record = line.starts_with('{') ? first_json_value(line) : std::nullopt;
  if (!record) return false;
  std::vector<std::string> names = roles_in(*record);
  for (const Flat::Value& value : record->values) names.push_back(value.name);
  return holds_columns(names, options.targets.empty() ? ReadOptions{.targets = {"text"}} : options);
}

std::string json_line(const Record& record) {
  nlohmann::json object;
  if (!record.source.empty()) object["source"] = record.source;
  if (record.source.empty() && record.targets.size() == 1) {
    object["text"] = record.targets[0];
  } else {
    object["targets"] = record.targets;
  }
  // DEL is the one control character that would otherwise be left for the terminal's escaping, which is not
  // JSON's.
  const std::string line = object.dump();
  return line.find('\x7f') == std::string::npos ? line : object.dump(-1, ' ', true);
}

}  // namespace dlm
