// Plain text: a document to a line, a paragraph or a file, or between separators.

#include "data/readers/reading.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr std::string_view kEndOfText = "<|endoftext|>";

struct Layout {
  int64_t lines = 0, gaps = 0, lines_with_tabs = 0;  // a gap is a run of blank lines between two others
  int64_t separators = 0;
  bool has_separator = false;  // at the end of a line
};

Layout survey(std::string_view sample) {
  Layout layout;
  bool after_blank = false;
  while (!sample.empty()) {
    const std::string_view line = trimmed(take_line(sample));
    if (!line.empty()) {
      layout.gaps += after_blank && layout.lines > 0;
      layout.lines += 1;
      layout.lines_with_tabs += line.find('\t') != std::string_view::npos;
      for (size_t at = 0; (at = line.find(kEndOfText, at)) != std::string_view::npos; ++at)
        ++layout.separators;
      layout.has_separator |= line.ends_with(kEndOfText);
    }
    after_blank = line.empty();
  }
  return layout;
}

std::string guess_division(TextStream& stream, bool one_of_many, Reading& reading) {
  const Layout layout = survey(stream.ahead(kSampleBytes));
  const auto guess = [&](const char* division, std::string_view what) {
    reading.guess(stream.name(),
                  concat("taking ", what, " as a document; to change that, set ", setting("documents")));
    return division;
  };
  // A rare one inside a line says nothing about where the other documents end.
  const bool has_inner = layout.separators * 100 > layout.lines;
  if (layout.has_separator || has_inner)
    return guess("separator", concat("the text before each ", kEndOfText));
  if (one_of_many && stream.holds_the_rest()) return guess("file", "each file like this one");
  // A few stray blank lines do not make paragraphs.
  if (layout.gaps >= 3 && layout.gaps * 30 >= layout.lines) return guess("paragraph", "each paragraph");
  if (layout.lines > 1 && layout.lines_with_tabs == layout.lines) {
    reading.guess(stream.name(), "every line holds a tab; if this is a table, choose columns with --target");
  }
  return guess("line", "each line");
}

}  // namespace

void read_text(TextStream& stream, bool one_of_many, Reading& reading) {
  const ReadOptions& options = reading.options();
  std::string division = options.documents;
  if (division == "auto") {
    division = options.separator.empty() ? guess_division(stream, one_of_many, reading) : "separator";
  }
  const bool by_line = division == "line", by_paragraph = division == "paragraph";
  const bool by_separator = division == "separator";
  const std::string_view separator = options.separator.empty() ? kEndOfText : trimmed(options.separator);

  std::string document, line;
  int64_t first_line = 1;
  bool took_any = false;
  const auto finish_document = [&] {
    const std::string_view text = trimmed(document);
    if (!text.empty()) reading.take({"", {std::string(text)}});
    took_any |= !text.empty();
    document.clear();
    first_line = stream.line();
    return !text.empty();
  };
  // No prose holds <|endoftext|>, so it needs no line of its own, and ends a document of any kind.
  const std::string_view marker = separator != kEndOfText ? "" : kEndOfText;
  while (!stream.ahead(1).empty()) {
    if (const std::string_view part = stream.peek_line(marker); !marker.empty() && part.ends_with(marker)) {
      document += part.substr(0, part.size() - marker.size());
      stream.skip(part.size());
      if (stream.ahead(1).starts_with('\n')) stream.skip(1);
      if (!finish_document()) reading.count(stream.name(), stream.line() - 1, "empty documents skipped");
      continue;
    }
    stream.read_line(line);
    const int64_t number = stream.line() - 1;
    const std::string_view content = trimmed(line);
    if (by_separator && (separator == kEndOfText ? content.ends_with(separator) : content == separator)) {
      document.append(line, 0, line.rfind(separator));
      if (!finish_document()) reading.count(stream.name(), number, "empty documents skipped");
      continue;
    }
    if (document.size() + line.size() > kLongestRecord) {
      stream.fail(first_line, concat("the document is over the limit of ", kLongestRecord >> 20,
                                     " MiB; divide the file with ", setting("documents")));
    }
    document.append(line).push_back('\n');
    if (by_line && content.empty()) reading.count(stream.name(), number, "blank lines skipped");
    if (by_line || (by_paragraph && content.empty())) finish_document();
  }
  finish_document();
  if (!took_any) reading.count(stream.name(), 0, "empty files skipped");
}

}  // namespace dlm
