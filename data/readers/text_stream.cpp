#include "data/readers/text_stream.h"

#include <algorithm>
#include <utility>

#include "data/readers/unpack.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kChunk = size_t{64} << 10;
constexpr std::string_view kUtf8Mark = "\xEF\xBB\xBF";

// Cells may hold line feeds in a table whose rows end in CR, so the first line end has a say too.
bool returns_end_lines(std::string_view text) {
  int64_t returns = 0, feeds = 0, run = 0;
  bool return_first = false;
  for (const char c : text) {
    if (c == '\r') {
      ++run;
      continue;
    }
    if (c == '\n') ++feeds;
    if (c != '\n') returns += run;
    return_first |= returns > 0 && feeds == 0;
    run = 0;
  }
  return returns + run > feeds || (return_first && returns > 1 && returns * 8 > feeds);
}

}  // namespace

TextStream::TextStream(Input& input)
    : TextStream(input.name, [&input](char* into, size_t size) { return input.read(into, size); }) {}

TextStream::TextStream(std::string name, ReadBytes read, int64_t first_line)
    : name_(std::move(name)), read_(std::move(read)), raw_(kChunk, 0), line_(first_line) {}

std::string_view TextStream::ahead(size_t size) {
  while (!ended_ && text_.size() - position_ < size) fill();
  return std::string_view(text_).substr(position_);
}

std::string_view TextStream::further(std::string_view what) {
  refuse_past_limit(what);
  return ahead(std::min(2 * (text_.size() - position_), kLongestRecord) + 1);
}

void TextStream::refuse_past_limit(std::string_view what) const {
  if (text_.size() - position_ > kLongestRecord)
    fail(line_, concat(what, " is over the limit of ", kLongestRecord >> 20, " MiB"));
}

void TextStream::skip(size_t size) {
  const auto start = text_.begin() + position_;
  line_ += std::count(start, start + size, '\n');
  position_ += size;
}

std::string_view TextStream::peek_line(std::string_view marker) {
  constexpr size_t kStride = 1024;  // neither search runs far past what the other finds
  for (size_t searched = 0;;) {
    const std::string_view text = ahead(searched + 1).substr(0, searched + kStride);
    const std::string_view line = text.substr(0, text.find('\n', searched));
    const size_t found = marker.empty() ? std::string_view::npos
                                        : line.find(marker, searched - std::min(searched, marker.size()));
    if (found != std::string_view::npos) return line.substr(0, found + marker.size());
    if (line.size() < text.size() || text.size() == searched) return line;
    searched = text.size();
    if (searched > kLongestRecord) refuse_past_limit("the line");
  }
}

bool TextStream::read_line(std::string& line) {
  if (ahead(1).empty()) return false;
  line = peek_line();
  position_ = std::min(position_ + line.size() + 1, text_.size());
  ++line_;
  return true;
}

void TextStream::fail(int64_t line, std::string_view cause) const {
  throw InputError(concat(name_, ":", line, ": ", cause));
}

void TextStream::fill() {
  text_.erase(0, std::exchange(position_, 0));
  const size_t got = read_(raw_.data(), kChunk), from = text_.size();
  ended_ = short_reads_ ? got == 0 : got < kChunk;
  if (held_return_) text_ += '\r';
  if (const auto fault = decoder_.decode({raw_.data(), got}, ended_, text_))
    fail(line_ + std::ranges::count(text_, '\n'), *fault);
  if (!text_.empty() && !std::exchange(started_, true)) {
    if (text_.starts_with(kUtf8Mark)) text_.erase(0, kUtf8Mark.size());
    returns_end_lines_ = text_.find('\r') != std::string::npos && returns_end_lines(text_);
  }
  held_return_ = !ended_ && text_.size() > from && text_.back() == '\r';
  if (held_return_) text_.pop_back();
  unify_line_ends(from);
}

void TextStream::unify_line_ends(size_t from) {
  size_t kept = text_.find('\r', from);
  if (kept == std::string::npos) return;
  for (size_t i = kept; i < text_.size(); ++i) {
    if (text_[i] == '\r' && text_[i + 1] == '\n') continue;
    text_[kept++] = text_[i] == '\r' && returns_end_lines_ ? '\n' : text_[i];
  }
  text_.resize(kept);
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\n\r\v\f";
  if (text.starts_with(kUtf8Mark)) text.remove_prefix(kUtf8Mark.size());
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string_view take_line(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find('\n'));
  rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  return line;
}

}  // namespace dlm
