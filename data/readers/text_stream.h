#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "data/io/files.h"

struct UConverter;

namespace dlm {

// Turns a file's bytes into UTF-8, with ICU. The first chunk that is not plain ASCII settles the encoding.
class Decoder {
 public:
  // Appends to `text`, up to the first fault, and returns that fault.
  std::optional<std::string> decode(std::string_view bytes, bool last, std::string& text);
  const std::string& encoding() const { return encoding_; }

  bool guesses = true;  // if not, bytes that are not UTF-16 or UTF-32 pass as they are

 private:
  std::optional<std::string> choose(std::string_view bytes);
  std::optional<std::string> convert(std::string_view bytes, bool last, std::string& text);

  std::string encoding_;
  std::string waiting_;  // the end of a chunk, which may be part of a character
  bool at_start_ = true;
  std::shared_ptr<UConverter> from_, to_;
};

class Input;

constexpr size_t kLongestRecord = size_t{128} << 20;  // bytes in a line, row, JSON value or document

// A file as valid UTF-8 with line feeds, whatever its encoding, byte-order mark and line ends were.
// It holds only what has been looked at and not yet skipped.
class TextStream {
 public:
  explicit TextStream(Input& input);
  TextStream(std::string name, ReadBytes read);
  // `read` gives what has arrived, and nothing only at the end. Lines are then read as soon as they are
  // whole. One line says nothing about the encoding of the next, so the caller checks that each is UTF-8.
  void expect_short_reads() {
    short_reads_ = true;
    decoder_.guesses = false;
  }

  // The unread text: at least `size` bytes of it, unless the file ends sooner. Valid until the next look.
  std::string_view ahead(size_t size);
  // More than the last look gave. Refuses to go past kLongestRecord; `what` names the thing being read.
  std::string_view further(std::string_view what);
  bool holds_the_rest() const { return ended_; }
  void skip(size_t size);
  // The text up to the next line feed, or up to and with `marker` if that comes first.
  std::string_view peek_line(std::string_view marker = {});
  bool read_line(std::string& line);

  const std::string& name() const { return name_; }
  const std::string& encoding() const { return decoder_.encoding(); }
  int64_t line() const { return line_; }  // of the first unread byte, from 1
  [[noreturn]] void fail(int64_t line, std::string_view cause) const;

 private:
  void fill();
  void refuse_past_limit(std::string_view what) const;
  void unify_line_ends(size_t from);

  std::string name_;
  ReadBytes read_;
  Decoder decoder_;
  std::string raw_, text_;
  size_t position_ = 0;
  int64_t line_ = 1;
  bool started_ = false, ended_ = false, short_reads_ = false;
  bool returns_end_lines_ = false;  // as in files from old Macs; elsewhere a lone CR is text
  bool held_return_ = false;        // a chunk ended in CR, and the next may begin with its LF
};

// Without the white space around it, or the byte-order mark that joining two files leaves.
std::string_view trimmed(std::string_view text);
// The text of a JSON string, a field in quotes or a source. One that is indented or holds a line break, as
// code does, keeps the white space around it. Any other is trimmed.
std::string_view field_text(std::string_view text);
// Removes the first line from `rest`, and gives it without its line feed.
std::string_view take_line(std::string_view& rest);

}  // namespace dlm
