#include "data/readers/json.h"

#include <algorithm>
#include <deque>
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
  std::vector<std::vector<Turn>> turns;
  size_t bytes = 0;
  bool named = false;
  const auto choose_columns = [&] {
    if (keys.names().empty()) stream.fail(lines[0], "the records have no keys");
    columns.emplace(keys.names(), named, sample, stream, lines[0], reading);
    for (size_t i = 0; i < sample.size(); ++i) columns->take(sample[i], lines[i], std::move(turns[i]));
  };
  const auto take_row = [&](Flat row) {
    const int64_t line = row.line;
    for (auto& [name, text] : row.values) {
      if (const std::string_view inner = trimmed(text); !reading.aligned && inner.size() < text.size())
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

std::vector<Record> read_json_lines(const std::string& path) {
  std::vector<Record> records;
  std::istringstream lines(read_file(path));
  try {
    for (std::string line; std::getline(lines, line);) {
      const nlohmann::json object = nlohmann::json::parse(line);
      Record record{object.value("source", ""), object.value("targets", std::vector<std::string>())};
      if (record.targets.empty()) record.targets.push_back(object.at("text"));
      for (const auto& turn : object.value("turns", nlohmann::json()))
        record.turns.push_back({turn.at(0), turn.at(1)});
      records.push_back(std::move(record));
    }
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

struct Member {
  std::string key;
  char kind = 0;  // the first character of its value
  int64_t offset = 0, line = 0;
  // Of a list or an object:
  int64_t items = 0;
  char item_kind = 0;
  size_t keys_hash = 0;
  bool numbered = true, is_chat = false;

  bool is_container() const { return kind == '[' || kind == '{'; }
  bool differs_from(const Member& m) const {
    return kind != m.kind || items != m.items || keys_hash != m.keys_hash;
  }
  bool holds_records() const { return kind == '[' && item_kind == '{'; }
};

// The object that a file starts with. It may be as large as the file, and hold a table column by column, so
// it is spooled, and each column gets a cursor of its own.
class FirstObject {
 public:
  FirstObject(JsonCursor& file, const ReadOptions& options)
      : file_(file.stream()), line_(file_.line()), chosen_(options) {
    file.copy = &copy_;
    for (const char closing = file.enter(); const auto key = file.next_item(closing);) {
      Member member = survey(file, *key);
      if (members_.size() < kMostColumns) members_.push_back(std::move(member));
    }
    file.copy = nullptr;
  }

  Flat as_record() { return open(0, line_).read(); }

  void read_as_whole_file(const Take& take) {
    if (members_.empty() || any([&](const Member& m) { return shows_a_record(m); })) return take(as_record());
    const Member *columns = find("columns"), *data = find("data");
    if (columns && data && columns->kind == '[' && data->kind == '[' && data->item_kind == '[')
      return read_named_rows(*columns, *data, take);

    // If a chosen column is among the keys, they are the columns. If none is, they may number or name the
    // rows.
    const Member* first = first_of([&](const Member& m) { return chosen_.reaches(m.key); });
    const bool has_plain_values = any([](const Member& m) { return !m.is_container(); });
    if (const Member* list = first ? nullptr : list_of_records(has_plain_values))
      return read_items(list->offset, list->line, take);
    if (!first && !any([](const Member& m) { return !is_number(m.key) || (m.kind == '{' && m.numbered); }))
      return read_items(0, line_, take);
    if (!first && has_plain_values) return take(as_record());

    // The columns are the members shaped like this one. Any other, if it is not chosen, only describes them.
    const Member model = first ? *first : members_[0];
    const auto differs = [&](const Member& m) { return m.differs_from(model); };
    if (model.kind == '{' && !first && !model.numbered) {
      const bool is_keyed_by_row = members_.size() > 1 && (!chosen_.empty() || !any(differs));
      return is_keyed_by_row ? read_items(0, line_, take) : take(as_record());
    }
    if (const Member* odd =
            first_of([&](const Member& m) { return differs(m) && (!first || chosen_.reaches(m.key)); })) {
      file_.fail(odd->line, concat("\"", model.key, "\" and \"", odd->key,
                                   "\" do not match as columns, with ", model.items, " and ", odd->items,
                                   " items; if this object is one record, put it in a list"));
    }
    std::erase_if(members_, differs);
    read_columns(take);
  }

 private:
  Member survey(JsonCursor& file, const std::string& key) const {
    Member member{key, file.peek(), copy_.size(), file_.line()};
    if (!member.is_container()) {
      file.read();
      return member;
    }
    for (const char closing = file.enter(); const auto item_key = file.next_item(closing); ++member.items) {
      if (member.items == 0) member.item_kind = file.peek();
      Flat item;
      file.read(item, "1");
      if (member.items == 0) member.is_chat = member.holds_records() && !roles_in(item).empty();
      member.keys_hash = member.keys_hash * 31 + std::hash<std::string>()(*item_key);
      member.numbered &= is_number(*item_key);
    }
    return member;
  }

  // A chat, a chosen plain value, or a chosen path that leads through what would have to be the rows.
  bool shows_a_record(const Member& member) const {
    if (member.is_chat) return true;
    if (!member.is_container()) return chosen_.reaches(member.key);
    const std::optional<std::string> path = chosen_.path_below(member.key);
    return path && (member.kind == '[' ? is_number(path->substr(0, path->find('.'))) : !member.numbered);
  }

  // {"version": 1, "data": [{...}]}. With no column chosen, only a usual key tells it from a record with a
  // list.
  const Member* list_of_records(bool has_plain_values) const {
    const Member* list = first_of([](const Member& m) { return m.holds_records(); });
    if (!list) return nullptr;
    if (const Member* other = first_of([&](const Member& m) { return m.holds_records() && &m != list; })) {
      if (has_plain_values && chosen_.empty()) return nullptr;
      file_.fail(other->line, concat("both \"", list->key, "\" and \"", other->key,
                                     "\" hold records; save each in a file of its own"));
    }
    for (const char* usual : {"data", "rows", "records", "examples", "instances", "items"}) {
      if (list->key == usual) return list;
    }
    return has_plain_values && chosen_.empty() ? nullptr : list;
  }

  void read_items(int64_t offset, int64_t line, const Take& take) {
    JsonCursor& items = open(offset, line);
    for (const char closing = items.enter(); items.next_item(closing);) take(items.read());
  }

  // {"columns": ["a", "b"], "data": [[1, 2], [3, 4]]}
  void read_named_rows(const Member& columns, const Member& data, const Take& take) {
    const Flat names = open(columns.offset, columns.line).read();
    JsonCursor& rows = open(data.offset, data.line);
    for (rows.enter(); rows.next_item(']');) {
      if (rows.peek() != '[') file_.fail(rows.stream().line(), "a row of \"data\" is not a list");
      Flat record;
      rows.enter();
      for (size_t i = 0; rows.next_item(']'); ++i)
        rows.read(record,
                  i < names.values.size() ? std::string(trimmed(names.values[i].text)) : concat(i + 1));
      take(std::move(record));
    }
  }

  // {"a": [1, 3], "b": [2, 4]}, or {"a": {"0": 1, "1": 3}, "b": {"0": 2, "1": 4}}
  void read_columns(const Take& take) {
    char closing = 0;
    for (const Member& column : members_) closing = open(column.offset, column.line).enter();
    for (int64_t row = 0; row < members_[0].items; ++row) {
      Flat record;
      for (size_t i = 0; i < members_.size(); ++i) {
        cursors_[i].next_item(closing);
        cursors_[i].read(record, members_[i].key);
      }
      take(std::move(record));
    }
  }

  JsonCursor& open(int64_t offset, int64_t line) {
    return cursors_.emplace_back(streams_.emplace_back(file_.name(), copy_.reader(offset), line));
  }

  const Member* first_of(const std::function<bool(const Member&)>& fits) const {
    const auto found = std::ranges::find_if(members_, fits);
    return found == members_.end() ? nullptr : &*found;
  }

  bool any(const std::function<bool(const Member&)>& fits) const { return first_of(fits) != nullptr; }
  const Member* find(const char* key) const {
    return first_of([&](const Member& m) { return m.key == key; });
  }

  const TextStream& file_;
  int64_t line_;
  ChosenNames chosen_;
  Spool copy_{kSampleBytes};
  std::vector<Member> members_;  // the first few thousand
  std::deque<TextStream> streams_;
  std::deque<JsonCursor> cursors_;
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
    FirstObject object(file, options);
    if (file.peek() == 0) return object.read_as_whole_file(take);
    take(object.as_record());
  }
  while (file.peek() != 0) take(file.read());
}

}  // namespace dlm
