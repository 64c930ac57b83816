#pragma once

#include <istream>
#include <optional>
#include <streambuf>
#include <string>
#include <vector>

#include "data/readers/reading.h"
#include "data/readers/text_stream.h"

namespace dlm {

// A JSON record, with each leaf named by its path: {"a": {"b": 1}} gives a.b, and {"a": [{"b": 1}]} gives
// a.1.b. The leaves of a list under a key share its name; those of a bare list are columns 1, 2, ...
struct Flat {
  struct Value {
    std::string name, text;
  };
  std::vector<Value> values;
  bool named = false;
  int64_t line = 0;
  size_t bytes = 0;
  std::vector<Turn> turns;  // of a row that was made from a chat
};

// A whole value. Unlike the JSON library's trees, it keeps lines, the spelling of numbers, and the order of
// any number of keys.
struct JsonTree {
  char kind = 0;  // its first character
  int64_t line = 0;
  std::string key, text;
  std::vector<JsonTree> items;

  bool is_container() const { return kind == '[' || kind == '{'; }
};

// `value` as a record, or added to `record` as its member `key`.
Flat flattened(const JsonTree& value, const TextStream& file,
               const std::optional<std::string>& key = std::nullopt, Flat record = {});

// Steps through JSON text, and hands one value at a time to the parser.
class JsonCursor : private std::streambuf {
 public:
  explicit JsonCursor(TextStream& stream) : stream_(stream) {}

  // The first character of what comes next, past white space and commas; 0 at the end.
  char peek();
  Flat read();
  JsonTree read_tree(size_t depth = 1);
  // Steps into the list or object that comes next, and returns the bracket that will close it.
  char enter();
  // Whether another item follows there. In an object it passes the item's key, and gives it.
  std::optional<std::string> next_item(char closing);

  bool has_parsed_all() const { return given_ == text_.size(); }

 private:
  int_type underflow() override;
  void look_ahead(size_t size);

  TextStream& stream_;
  std::istream parser_input_{this};
  std::string_view text_;  // from the start of the value
  size_t given_ = 0;       // to the parser
  size_t tree_bytes_ = 0;
  bool in_string_ = false;
};

// The first value of `text`, or nothing if it is cut off or not valid.
std::optional<Flat> first_json_value(std::string_view text);
// Whether `text` is valid as far as it goes, and ends inside its first value.
bool is_cut_off_json(std::string_view text);

// Finds the records of a JSON file: values one after another, the items of an array, or a table in one
// object.
void for_each_json_record(TextStream& stream, JsonLayout layout, const ReadOptions& options,
                          const std::function<void(Flat)>& take);

}  // namespace dlm
