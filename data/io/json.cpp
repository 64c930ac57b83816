#include "data/io/json.h"

#include <algorithm>
#include <vector>

#include "data/io/files.h"
#include "data/readers/text_stream.h"

namespace dlm {
namespace {

using Json = nlohmann::json;

// Builds the tree from the parser's events, and stops at a limit before memory is spent.
class BoundedTree final : public nlohmann::json_sax<Json> {
 public:
  BoundedTree(Json& root, const JsonLimits& limits) : next_(&root), limits_(limits) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t&) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return add(Json::object()); }
  bool start_array(size_t) override { return add(Json::array()); }
  bool end_object() override { return end_array(); }

  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(string_t& name) override {
    const auto [member, is_new] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    if (!is_new) throw InputError("a JSON object has the same key twice");
    next_ = &member->second;
    return true;
  }

  bool parse_error(size_t offset, const std::string&, const Json::exception& error) override {
    const bool overflow = dynamic_cast<const Json::out_of_range*>(&error) != nullptr;
    throw InputError(overflow ? "a number is too large" : concat("byte ", offset - 1, ": not valid JSON"));
  }

 private:
  bool add(Json value) {
    if (++values_ > limits_.values) throw InputError(concat("more than ", limits_.values, " JSON values"));
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    if (next_->is_structured()) open_.push_back(next_);
    if (std::ssize(open_) > limits_.nesting)
      throw InputError(concat("nested more than ", limits_.nesting, " deep"));
    return true;
  }

  Json* next_;
  std::vector<Json*> open_;
  const JsonLimits& limits_;
  size_t values_ = 0;
};

}  // namespace

Json parse_json_object(std::string_view text, const JsonLimits& limits) {
  if (text.size() > limits.mebibytes << 20)
    throw InputError(concat("larger than ", limits.mebibytes, " MiB"));
  if (const size_t zero = text.find('\0');
      zero != std::string_view::npos)  // the parser would take it for the end
    throw InputError(concat("byte ", zero, ": not JSON: a zero byte"));
  Json root;
  BoundedTree tree(root, limits);
  Json::sax_parse(text, &tree);
  if (!root.is_object()) throw InputError("not a JSON object");
  return root;
}

Json read_json_object(const std::string& path, const JsonLimits& limits) {
  const MappedFile file = map_file(path);
  return read_at(path, [&] { return parse_json_object(file.bytes, limits); });
}

namespace {

// Null unless it is an object.
nlohmann::json parsed(std::string_view line) {
  try {
    return parse_json_object(line, {.mebibytes = 256, .nesting = 4, .values = 4096});
  } catch (const InputError&) {
    return {};
  }
}

// Another program may have appended straight after a torn line. Inside a string, a quote is escaped.
std::string_view last_object(std::string_view line) {
  for (size_t at = line.size(); at > 0 && (at = line.rfind("{\"", at - 1)) != std::string_view::npos;) {
    if (at + 2 < line.size() && std::isalpha(static_cast<unsigned char>(line[at + 2])) != 0)
      return line.substr(at);
  }
  return {};
}

}  // namespace

void read_json_log(const std::string& path, const Notice& notice,
                   const std::function<void(const nlohmann::json&, std::string_view)>& take) {
  if (!is_present(path)) return;
  const MappedFile file = map_file(path);
  int64_t number = 0, torn = 0, first_torn = 0;
  for (std::string_view rest = file.bytes; !rest.empty();) {
    ++number;
    std::string_view text = take_line(rest);
    if (text.empty()) continue;
    nlohmann::json line = parsed(text);
    if (line.is_null()) {
      const bool is_being_written = rest.empty() && !file.bytes.ends_with('\n');
      if (!is_being_written && torn++ == 0) first_torn = number;
      text = last_object(text);
      line = parsed(text);
    }
    if (!line.is_null()) read_at(concat(path, ":", number), [&] { take(line, text); });
  }
  if (torn > 0 && notice)
    notice(concat(path, ":", first_torn, ": skipped a torn line", torn > 1 ? concat(", one of ", torn) : ""));
}

bool lines_have_keys(std::string_view bytes, std::initializer_list<std::string_view> needed,
                     std::initializer_list<std::string_view> optional) {
  while (!bytes.empty()) {
    const nlohmann::json line = parsed(take_line(bytes));
    const auto is_there = [&](std::string_view key) { return line.contains(std::string(key)); };
    if (!std::ranges::all_of(needed, is_there) ||
        line.size() != needed.size() + std::ranges::count_if(optional, is_there))
      return false;
  }
  return true;
}

}  // namespace dlm
