#include "cli/terminal.h"

#include <fmt/format.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <utility>

#include "data/tokenizer/unicode.h"
#include "engine/error.h"

namespace dlm {
namespace {

size_t status_width = 0;
bool is_muted = false, line_is_open = false;

// Failure is ignored: losing the terminal must not end a run.
void write_to_stderr(const std::string& text) { std::fputs(text.c_str(), stderr); }

void erase_status() {
  if (status_width > 0) write_to_stderr(fmt::format("\r{:{}}\r", "", status_width));
  status_width = 0;
}

// A text that is being streamed shares the screen with stderr.
void make_room() {
  erase_status();
  if (std::exchange(line_is_open, false) && isatty(STDOUT_FILENO) != 0) write_to_stderr("\n");
}

// The C1 controls, and the embeddings, overrides and isolates that reorder the text around them.
bool is_wide_control(char32_t code) {
  return (code >= 0x80 && code < 0xa0) || (code >= 0x202a && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escape(std::string_view text, bool keep_line_feeds) {
  std::string shown;
  while (!text.empty()) {
    const auto [code, size] = tokenizer::first_character(text);
    const std::string_view bytes = text.substr(0, size);
    const bool is_broken = code == tokenizer::kReplacement && bytes != "\xef\xbf\xbd";
    if (code == '\n') {
      shown += keep_line_feeds ? "\n" : "\\n";
    } else if ((code < 0x20 && code != '\t') || code == 0x7f || is_broken) {
      for (const char byte : bytes) shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    } else if (is_wide_control(code)) {
      shown += fmt::format("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      shown += bytes;
    }
    text.remove_prefix(size);
  }
  return shown;
}

}  // namespace

std::string printable(std::string_view text) { return escape(text, true); }
std::string one_line(std::string_view text) { return escape(text, false); }

void print_result(std::string_view text) { print_part(concat(text, "\n")); }

void print_part(std::string_view text) {
  if (is_muted || text.empty()) return;
  erase_status();
  line_is_open = text.back() != '\n';
  const std::string shown = printable(text);
  if (std::fwrite(shown.data(), 1, shown.size(), stdout) != shown.size() || std::fflush(stdout) != 0) {
    throw Error(concat("cannot write to standard output: ", std::strerror(errno)));
  }
}

void print_notice(const std::string& line) {
  if (is_muted) return;
  make_room();
  write_to_stderr(one_line(line) + '\n');
}

std::optional<std::string> ask(const std::string& question) {
  make_room();
  write_to_stderr(question);
  if (std::string answer; std::getline(std::cin, answer)) return answer;
  write_to_stderr("\n");
  return std::nullopt;
}

TerminalSize terminal_size() {
  winsize window{};
  const bool sized = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0;
  return {sized && window.ws_col > 1 ? window.ws_col : 80, sized && window.ws_row > 0 ? window.ws_row : 24};
}

bool status_is_shown() { return !is_muted && isatty(STDERR_FILENO) != 0; }

void mute_terminal() { is_muted = true; }

void print_status(const std::string& line) {
  if (!status_is_shown()) return;
  const std::string shown = one_line(line).substr(0, terminal_size().columns - 1);
  write_to_stderr(fmt::format("\r{:{}}", shown, std::max(status_width, size_t{1})));
  status_width = shown.size();
}

}  // namespace dlm
