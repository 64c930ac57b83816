#include "data/readers/json.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "engine/error.h"

namespace dlm {
namespace {

using Json = nlohmann::json;

constexpr size_t kDeepest = 64, kLongestName = 1024, kMostValues = size_t{1} << 20;
constexpr size_t kLargestTree = size_t{2} << 30,
                 kValueBytes = 100;  // its texts, and about a node for each value
constexpr size_t kEscapeBytes = 6;   // \uXXXX

class Flattener final : public nlohmann::json_sax<Json> {
 public:
  Flattener(Flat& flat, const std::optional<std::string>& key) : flat_(flat) {
    if (key) levels_.push_back({"", std::string(trimmed(*key))});
    flat_.named |= key.has_value();
  }

  std::string fault;

  bool null() override { return leaf(""); }
  bool boolean(bool value) override { return leaf(value ? "true" : "false"); }
  bool number_integer(number_integer_t value) override { return leaf(std::to_string(value)); }
  bool number_unsigned(number_unsigned_t value) override { return leaf(std::to_string(value)); }
  bool number_float(number_float_t, const string_t& spelling) override { return leaf(spelling); }
  bool string(string_t& value) override { return leaf(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return open(false); }
  bool start_array(size_t) override { return open(true); }
  bool end_object() override { return close(); }
  bool end_array() override { return (levels_.back().items > 0 || leaf("")) && close(); }

  bool key(string_t& name) override { return name_next(name); }

  bool add(const JsonTree& value) {
    flat_.bytes += value.text.size();
    if (!value.is_container()) return leaf(value.text);
    const auto add_item = [&](const JsonTree& item) { return name_next(item.key) && add(item); };
    return open(value.kind == '[') && std::ranges::all_of(value.items, add_item) &&
           (value.kind == '[' ? end_array() : end_object());
  }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    if (const size_t dash = cause.find(" - "); dash != std::string_view::npos) cause.remove_prefix(dash + 3);
    fault = concat("not valid JSON: ", cause.substr(0, 160));
    return false;
  }

 private:
  struct Level {
    std::string prefix, key;
    bool list = false;
    size_t items = 0;
  };

  bool name_next(std::string_view name) {
    levels_.back().key = trimmed(name);
    return levels_.back().prefix.size() + name.size() <= kLongestName ||
           refuse(kLongestName, " bytes in a name");
  }

  std::string next_name(bool is_leaf) {
    if (levels_.empty()) return is_leaf ? "1" : "";
    Level& level = levels_.back();
    ++level.items;
    if (level.list && is_leaf && levels_.size() > 1) return level.prefix;
    return concat(level.prefix, levels_.size() > 1 ? "." : "", level.list ? concat(level.items) : level.key);
  }

  bool leaf(std::string_view text) {
    flat_.values.push_back({next_name(true), std::string(text)});
    return flat_.values.size() <= kMostValues || refuse(kMostValues, " values");
  }

  bool open(bool list) {
    if (levels_.empty()) flat_.named = !list;
    levels_.push_back({next_name(false), "", list});
    return levels_.size() <= kDeepest || refuse(kDeepest, " levels of nesting");
  }

  bool close() {
    levels_.pop_back();
    return true;
  }

  bool refuse(size_t limit, const char* what) {
    fault = concat("the record is over the limit of ", limit, what);
    return false;
  }

  Flat& flat_;
  std::vector<Level> levels_;
};

// Whether `text` starts with the escape of one of the 1,024 surrogates from `first` on.
bool starts_with_surrogate(std::string_view text, unsigned first) {
  unsigned unit = 0;
  if (text.size() >= kEscapeBytes && text.starts_with("\\u"))
    std::from_chars(&text[2], text.data() + kEscapeBytes, unit, 16);
  return unit >= first && unit < first + 0x400;
}

}  // namespace

char JsonCursor::peek() {
  for (std::string_view text = stream_.ahead(1); !text.empty(); text = stream_.ahead(1)) {
    const size_t other = text.find_first_not_of(" \t\n\r,");
    stream_.skip(std::min(other, text.size()));
    if (other == std::string_view::npos) continue;
    if (text[other] == 0) stream_.fail(stream_.line(), "not valid JSON: a zero byte");
    return text[other];
  }
  return 0;
}

Flat JsonCursor::read() {
  const char first = peek();
  Flat record{.line = stream_.line()};
  text_ = stream_.ahead(0);
  given_ = 0;
  in_string_ = false;
  setg(nullptr, nullptr, nullptr);
  Flattener flattener(record, std::nullopt);
  if (!Json::sax_parse(parser_input_, &flattener, Json::input_format_t::json, false)) {
    const std::string_view before =
        trimmed(text_.substr(0, given_ - std::min<size_t>(given_, egptr() - gptr())));
    const bool is_foreign =
        before.size() <= 1 && std::string_view("`/#<").find(first) != std::string_view::npos;
    stream_.fail(stream_.line() + std::ranges::count(before, '\n'),
                 is_foreign
                     ? concat("not valid JSON, which has no comments, fences or markup: a value starts with ",
                              std::string(1, first))
                     : flattener.fault);
  }
  const auto is_digit = [](char c) { return c >= '0' && c <= '9'; };
  const bool is_number = is_digit(first) || (first == '-' && text_[1] != 'I');
  if (is_number && !is_digit(text_[given_ - 1])) --given_;  // only the next character ends a number
  record.bytes = given_;
  stream_.skip(given_);
  return record;
}

JsonTree JsonCursor::read_tree(size_t depth) {
  JsonTree tree{peek(), stream_.line()};
  if (depth > kDeepest)
    stream_.fail(tree.line, concat("the record is over the limit of ", kDeepest, " levels of nesting"));
  if (tree.is_container()) {
    for (const char closing = enter(); auto key = next_item(closing);) {
      tree_bytes_ += key->size();
      tree.items.emplace_back(read_tree(depth + 1)).key = std::move(*key);
    }
  } else {
    tree.text = std::move(read().values[0].text);
  }
  tree_bytes_ += kValueBytes + tree.text.size();
  if (tree_bytes_ > kLargestTree) {
    stream_.fail(stream_.line(),
                 concat("a file that is one object is held in memory, and this one is over the limit of ",
                        kLargestTree >> 30, " GiB; save it as JSON lines"));
  }
  return tree;
}

Flat flattened(const JsonTree& value, const TextStream& file, const std::optional<std::string>& key,
               Flat record) {
  if (record.line == 0) record.line = value.line;
  if (Flattener flattener(record, key); !flattener.add(value)) file.fail(value.line, flattener.fault);
  return record;
}

char JsonCursor::enter() {
  const char opening = peek();
  stream_.skip(1);
  return opening == '[' ? ']' : '}';
}

std::optional<std::string> JsonCursor::next_item(char closing) {
  const char next = peek();
  if (next == 0)
    stream_.fail(stream_.line(),
                 concat("not valid JSON: the ", closing == ']' ? "array" : "object", " is never closed"));
  if (next == closing) {
    stream_.skip(1);
    return std::nullopt;
  }
  if (closing == ']') return "";
  Flat key = read();
  if (next != '"' || peek() != ':')
    stream_.fail(key.line, "not valid JSON: expected a key in double quotes, and a colon");
  stream_.skip(1);
  return std::string(trimmed(key.values[0].text));
}

// Gives the parser the text piece by piece. Python writes two things that JSON lacks, and they are replaced
// on the way: NaN and Infinity by null, and half a surrogate pair by U+FFFD.
JsonCursor::int_type JsonCursor::underflow() {
  look_ahead(2 * kEscapeBytes);
  const std::string_view rest = text_.substr(given_);
  if (rest.empty()) return traits_type::eof();
  size_t size = 1;
  std::string_view piece;
  if (rest[0] == '"') {
    in_string_ = !in_string_;
  } else if (!in_string_) {
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (rest.starts_with(word)) std::tie(piece, size) = std::pair("null", word.size());
    }
  } else if (rest[0] != '\\') {
    size = std::ranges::find_if(rest, [](char c) { return c == '"' || c == '\\'; }) - rest.begin();
  } else if (starts_with_surrogate(rest, 0xd800) &&
             starts_with_surrogate(rest.substr(kEscapeBytes), 0xdc00)) {
    size = 2 * kEscapeBytes;
  } else if (starts_with_surrogate(rest, 0xd800) || starts_with_surrogate(rest, 0xdc00)) {
    std::tie(piece, size) = std::pair("\ufffd", kEscapeBytes);
  } else {
    size = std::min<size_t>(2, rest.size());
  }
  if (piece.empty()) piece = rest.substr(0, size);
  given_ += size;
  char* start = const_cast<char*>(piece.data());
  setg(start, start, start + piece.size());
  return traits_type::to_int_type(*start);
}

void JsonCursor::look_ahead(size_t size) {
  while (text_.size() - given_ < size && !stream_.holds_the_rest())
    text_ = stream_.further("the record, or a bracket left open in it,");
}

std::optional<Flat> first_json_value(std::string_view text) try {
  TextStream stream("", reader_of(text));
  return JsonCursor(stream).read();
} catch (const InputError&) {
  return std::nullopt;
}

bool is_cut_off_json(std::string_view text) {
  TextStream stream("", reader_of(text));
  JsonCursor cursor(stream);
  try {
    cursor.read();
  } catch (const InputError&) {
    return cursor.has_parsed_all();
  }
  return false;
}

}  // namespace dlm
