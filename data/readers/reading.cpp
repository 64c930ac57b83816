#include "data/readers/reading.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <initializer_list>

#include "engine/error.h"

namespace dlm {
namespace {

void check_choice(const std::string& name, const std::string& value,
                  std::initializer_list<std::string_view> choices) {
  if (value == "auto" || std::find(choices.begin(), choices.end(), value) != choices.end()) return;
  throw InputError(fmt::format("{} is \"{}\", which is not one of: auto, {}", setting(name), value,
                               fmt::join(choices, ", ")));
}

}  // namespace

std::string setting(const std::string& name) { return concat("data.", name, " (dlm data --", name, ")"); }

Reading::Reading(const ReadOptions& options, Notice notice, std::function<void(Record)> take)
    : options_(options), notice_(std::move(notice)), take_(std::move(take)) {
  check_choice("format", options.format, {"text", "csv", "tsv", "jsonl"});
  check_choice("documents", options.documents, {"line", "paragraph", "file", "separator"});
  check_choice("header", options.header, {"yes", "no"});
  check_choice("quoting", options.quoting, {"csv", "backslash", "none"});
}

void Reading::take(Record record) {
  ++records_;
  take_(std::move(record));
}

void Reading::guess(const std::string& file, const std::string& what) {
  if (guesses_.insert(what).second && notice_) notice_(concat(file, ": ", what));
}

void Reading::count(const std::string& file, int64_t line, const std::string& what) {
  Count& count = counts_[what];
  if (count.times++ == 0) count.first_place = line > 0 ? concat(file, ":", line) : file;
}

void Reading::finish(const std::string& input) {
  for (const auto& [what, count] : counts_) {
    const char* more = count.times > 1 ? ", the first here" : "";
    if (notice_) notice_(concat(count.first_place, ": ", what, ": ", count.times, more));
  }
  if (records_ == 0 && !aligned) throw InputError(concat(input, ": there is no text to read"));
}

}  // namespace dlm
