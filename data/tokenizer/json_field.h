#pragma once

#include <string>
#include <string_view>

#include "data/io/json.h"
#include "data/tokenizer/unicode.h"

namespace dlm::tokenizer {

// A JSON value that knows its place in the file, for messages. A missing one reads as null.
class Field {
 public:
  using Json = nlohmann::json;
  explicit Field(const Json& value, std::string place = "") : value_(&value), place_(std::move(place)) {}

  const Json& json() const { return *value_; }
  bool present() const { return !value_->is_null(); }

  Field operator[](const char* key) const {
    static const Json missing;
    if (present() && !value_->is_object()) fail("must be an object");
    const auto found = value_->find(key);
    return Field(found == value_->end() ? missing : *found, concat(place_, place_.empty() ? "" : ".", key));
  }

  size_t size() const {
    if (present() && !value_->is_array()) fail("must be a list");
    return value_->size();
  }

  Field item(size_t i) const {
    if (i >= size()) fail("is too short");
    return Field((*value_)[i], concat(place_, "[", i, "]"));
  }

  const std::string& text() const {
    if (!value_->is_string()) fail("must be a string");
    return value_->get_ref<const std::string&>();
  }

  std::string text_or(const char* fallback) const { return present() ? text() : fallback; }

  bool flag_or(bool fallback) const {
    if (present() && !value_->is_boolean()) fail("must be true or false");
    return present() ? value_->get<bool>() : fallback;
  }

  int number_below(int limit) const {
    if (!is_number_below(*value_, limit)) fail("must be a whole number below ", limit);
    return value_->get<int>();
  }

  static bool is_number_below(const Json& value, uint64_t limit) {
    return value.is_number_unsigned() && value.get<uint64_t>() < limit;
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw InputError(concat(place_, ": ", parts...));
  }

  [[noreturn]] void refuse(std::string_view feature) const { fail(excerpt(feature), " is not supported"); }

  static std::string excerpt(std::string_view text) {
    constexpr size_t kLongest = 200;
    return concat(valid_utf8(text.substr(0, kLongest)), text.size() > kLongest ? "..." : "");
  }

 private:
  const Json* value_;
  std::string place_;
};

}  // namespace dlm::tokenizer
