#include "data/readers/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <unordered_map>

#include "data/io/files.h"
#include "data/readers/chats.h"
#include "data/readers/columns.h"
#include "engine/error.h"

namespace dlm {

// JSON records, as rows of named columns. Only a few are in memory at a time.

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
        if (is_full()) continue;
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
  bool is_full() const { return by_spelling_.size() >= kMostColumns; }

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
  std::vector<std::vector<Turn>> turns;
  size_t bytes = 0;
  bool named = false;
  const auto choose_columns = [&] {
    if (keys.names().empty()) stream.fail(lines[0], "the records have no keys");
    if (keys.is_full() && !holds_columns(keys.names(), reading.options())) {
      stream.fail(lines[0],
                  concat("only the first ", kMostColumns,
                         " keys can be chosen, and a chosen one is not among them; move it to the front"));
    }
    columns.emplace(keys.names(), named, sample, stream, lines[0], reading);
    for (size_t i = 0; i < sample.size(); ++i) columns->take(sample[i], lines[i], std::move(turns[i]));
  };
  const auto take_row = [&](Flat row) {
    const int64_t line = row.line;
    for (auto& [name, text] : row.values) {
      if (const std::string_view inner = field_text(text); !reading.aligned && inner.size() < text.size())
        text = std::string(inner);
    }
    std::vector<Turn> own = std::move(row.turns);
    if (columns) return columns->take(keys.cells_of(std::move(row)), line, std::move(own));
    turns.push_back(std::move(own));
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

bool looks_like_json(std::string_view sample) {
  const bool may_go_on = sample.size() >= kSampleBytes;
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
  if (options.are_prompts && !names.empty()) return true;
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
  for (const Turn& turn : record.turns)
    object["turns"].push_back(nlohmann::json::array({turn.role, turn.text}));
  // DEL is the one control character that would otherwise be left for the terminal's escaping, which is not
  // JSON's.
  const std::string line = object.dump();
  return line.find('\x7f') == std::string::npos ? line : object.dump(-1, ' ', true);
}

Record record_of_json_line(std::string_view line) {
  const nlohmann::json object = nlohmann::json::parse(line);
  Record record{object.value("source", ""), object.value("targets", std::vector<std::string>())};
  if (record.targets.empty()) record.targets.push_back(object.at("text"));
  for (const auto& turn : object.value("turns", nlohmann::json()))
    record.turns.push_back({turn.at(0), turn.at(1)});
  return record;
}

std::vector<Record> read_json_lines(const std::string& path) {
  std::vector<Record> records;
  std::istringstream lines(read_file(path));
  try {
    for (std::string line; std::getline(lines, line);) records.push_back(record_of_json_line(line));
  } catch (const nlohmann::json::exception&) {
    throw InputError(concat(path, ":", records.size() + 1, ": damaged; copy it again"));
  }
  return records;
}

namespace {

using Take = std::function<void(Flat)>;

bool is_number(std::string_view key) {
  return !key.empty() && key.find_first_not_of("0123456789") == std::string_view::npos;
}

bool is_numbered(const JsonTree& value) {
  return std::ranges::all_of(value.items, is_number, &JsonTree::key);
}

char item_kind(const JsonTree& value) { return value.items.empty() ? '\0' : value.items[0].kind; }
bool holds_records(const JsonTree& value) { return value.kind == '[' && item_kind(value) == '{'; }

// A file that is one object, which may be one record or a whole table.
class LoneObject {
 public:
  LoneObject(JsonTree object, const TextStream& file, const ReadOptions& options, const Take& take)
      : object_(std::move(object)), file_(file), chosen_(options), take_(take) {}

  void read() {
    if (object_.items.empty() || first_of([&](const JsonTree& m) { return shows_a_record(m); }))
      return take(object_);
    const JsonTree* columns = first_of([](const JsonTree& m) { return m.key == "columns" && m.kind == '['; });
    const JsonTree* data = first_of([](const JsonTree& m) { return m.key == "data" && m.kind == '['; });
    if (columns && data && item_kind(*data) == '[') return read_named_rows(*columns, *data);

    // If a chosen column is among the keys, they are the columns. If none is, they may number or name the
    // rows.
    const JsonTree* first = first_of([&](const JsonTree& m) { return chosen_.reaches(m.key); });
    const bool has_plain_values = first_of(std::not_fn(&JsonTree::is_container));
    if (const JsonTree* list = first ? nullptr : list_of_records(has_plain_values)) return read_items(*list);
    if (!first && is_numbered(object_) &&
        !first_of([](const JsonTree& m) { return m.kind == '{' && is_numbered(m); }))
      return read_items(object_);
    if (!first && has_plain_values) return take(object_);

    // The columns are the members shaped like this one. Any other, if it is not chosen, only describes them.
    const JsonTree& model = first ? *first : object_.items[0];
    const auto differs = [&](const JsonTree& m) {
      return m.kind != model.kind ||
             !std::ranges::equal(m.items, model.items, {}, &JsonTree::key, &JsonTree::key);
    };
    if (model.kind == '{' && !first && !is_numbered(model)) {
      const bool is_keyed_by_row = object_.items.size() > 1 && (!chosen_.empty() || !first_of(differs));
      return is_keyed_by_row ? read_items(object_) : take(object_);
    }
    // {"a": [1, 3], "b": [2, 4]}, or {"a": {"0": 1, "1": 3}, "b": {"0": 2, "1": 4}}
    std::vector<const JsonTree*> alike;
    for (const JsonTree& member : object_.items) {
      if (!differs(member)) {
        alike.push_back(&member);
      } else if (!first || chosen_.reaches(member.key)) {
        file_.fail(member.line,
                   concat("\"", model.key, "\" and \"", member.key, "\" do not match as columns, with ",
                          model.items.size(), " and ", member.items.size(),
                          " items; if this object is one record, put it in a list"));
      }
    }
    for (size_t row = 0; row < model.items.size(); ++row) {
      Flat record;
      for (const JsonTree* column : alike)
        record = flattened(column->items[row], file_, column->key, std::move(record));
      take_(std::move(record));
    }
  }

 private:
  // A chat, a chosen plain value, or a chosen path that leads through what would have to be the rows.
  bool shows_a_record(const JsonTree& member) const {
    if (!member.is_container()) return chosen_.reaches(member.key);
    if (holds_records(member) && !roles_in(flattened(member.items[0], file_, "1")).empty()) return true;
    const std::optional<std::string> path = chosen_.path_below(member.key);
    return path && (member.kind == '[' ? is_number(path->substr(0, path->find('.'))) : !is_numbered(member));
  }

  // {"version": 1, "data": [{...}]}. With no column chosen, only a usual key tells it from a record with a
  // list.
  const JsonTree* list_of_records(bool has_plain_values) const {
    const JsonTree* list = first_of(holds_records);
    if (!list) return nullptr;
    if (const JsonTree* other = first_of([&](const JsonTree& m) { return holds_records(m) && &m != list; })) {
      if (has_plain_values && chosen_.empty()) return nullptr;
      file_.fail(other->line, concat("both \"", list->key, "\" and \"", other->key,
                                     "\" hold records; save each in a file of its own"));
    }
    for (const char* usual : {"data", "rows", "records", "examples", "instances", "items"}) {
      if (list->key == usual) return list;
    }
    return has_plain_values && chosen_.empty() ? nullptr : list;
  }

  void take(const JsonTree& record) const { take_(flattened(record, file_)); }

  void read_items(const JsonTree& rows) const {
    for (const JsonTree& row : rows.items) take(row);
  }

  // {"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}
  void read_named_rows(const JsonTree& columns, const JsonTree& data) const {
    for (const JsonTree& row : data.items) {
      if (row.kind != '[') file_.fail(row.line, "a row of \"data\" is not a list");
      Flat record;
      for (size_t i = 0; i < row.items.size(); ++i)
        record =
            flattened(row.items[i], file_, i < columns.items.size() ? columns.items[i].text : concat(i + 1),
                      std::move(record));
      take_(std::move(record));
    }
  }

  const JsonTree* first_of(const std::function<bool(const JsonTree&)>& fits) const {
    const auto found = std::ranges::find_if(object_.items, fits);
    return found == object_.items.end() ? nullptr : &*found;
  }

  const JsonTree object_;
  const TextStream& file_;
  ChosenNames chosen_;
  const Take& take_;
};

}  // namespace

void for_each_json_record(TextStream& stream, JsonLayout layout, const ReadOptions& options,
                          const Take& take) {
  JsonCursor file(stream);
  const char first = file.peek();
  const std::string_view sample = stream.ahead(kSampleBytes);
  const std::optional<Flat> value = layout == JsonLayout::kAny ? first_json_value(sample) : std::nullopt;
  const bool may_be_alone =
      layout == JsonLayout::kAny && (!value || trimmed(sample.substr(value->bytes)).empty());
  // A lone list of strings is a pair if a source is chosen, and otherwise so many texts.
  if (may_be_alone && first == '[' &&
      (options.source.empty() || !trimmed(sample.substr(1)).starts_with('"'))) {
    for (file.enter(); file.next_item(']');) take(file.read());
    if (file.peek() != 0) stream.fail(stream.line(), "not valid JSON: text follows the array");
  } else if (may_be_alone && first == '{') {
    JsonTree object = file.read_tree();
    if (file.peek() == 0) return LoneObject(std::move(object), stream, options, take).read();
    take(flattened(object, stream));
  }
  while (file.peek() != 0) take(file.read());
}

}  // namespace dlm
