#include "cli/animation.h"

#include <fmt/format.h>
#include <unicode/uchar.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "cli/terminal.h"
#include "data/tokenizer/unicode.h"
#include "engine/error.h"
#include "engine/tools/profiler.h"
#include "sample/prompt.h"

namespace dlm {
namespace {

int columns_of(UChar32 code) {
  if ((U_GET_GC_MASK(code) & (U_GC_MN_MASK | U_GC_ME_MASK | U_GC_CF_MASK)) != 0) return 0;
  const int width = u_getIntPropertyValue(code, UCHAR_EAST_ASIAN_WIDTH);
  return width == U_EA_WIDE || width == U_EA_FULLWIDTH ? 2 : 1;
}

// While a picture stands, the cursor is hidden and rests at its top left, and lines do not wrap. So neither a
// resized window nor a character of surprising width can put the next picture in the wrong place.
constexpr std::string_view kTakeOver = "\x1b[?25l\x1b[?7l\r", kHandBack = "\x1b[0m\x1b[?7h\x1b[?25h";
constexpr int kSignals[] = {SIGINT, SIGTERM, SIGQUIT, SIGTSTP};
volatile std::sig_atomic_t rows_drawn = 0;

void put(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(STDERR_FILENO, text.data(), text.size());
    if (written <= 0) return;
    text.remove_prefix(written);
  }
}

// Leaves the picture standing above the cursor, and lets the signal do what it would have done.
void step_aside(int number) {
  put(kHandBack);
  for (int row = 0; row < rows_drawn; ++row) put("\r\n");
  rows_drawn = 0;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void handle_signals(void (*handler)(int)) {
  for (const int number : kSignals) {
    if (std::signal(number, handler) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

// The hue is the noise, from teal to magenta in tones that show on black and on white. The weight is the
// confidence.
std::string shade(const Frame::Guess& guess) {
  constexpr int kHues[] = {37, 38, 32, 68, 104, 134, 170};
  const float noise = guess.noise > 0 ? std::min(guess.noise, 1.f) : 0;
  return concat(guess.confidence >= 0.9f   ? "1;"
                : guess.confidence >= 0.5f ? ""
                                           : "2;",
                "38;5;", kHues[std::lround(noise * (std::size(kHues) - 1))]);
}

// Text broken into the rows of a terminal.
class Rows {
 public:
  Rows(int width, bool coloured) : width_(width), coloured_(coloured) {}

  void add(std::string_view text, const std::string& style) {
    const std::string safe = printable(text);
    for (std::string_view rest = safe; !rest.empty();) {
      const auto [code, size] = tokenizer::first_character(rest);
      if (code == '\n') {
        break_row();
      } else if (code == '\t') {
        for (int spaces = 8 - column_ % 8; spaces > 0; --spaces) place(" ", 1, style);
      } else {
        place(rest.substr(0, size), columns_of(static_cast<UChar32>(code)), style);
      }
      rest.remove_prefix(size);
    }
    set_style("");
  }

  int count() const { return static_cast<int>(rows_.size()); }
  const std::string& operator[](int row) const { return rows_[row]; }

 private:
  void place(std::string_view character, int width, const std::string& style) {
    if (column_ > 0 && column_ + width > width_) break_row();
    set_style(style);
    rows_.back() += character;
    column_ += width;
  }

  void break_row() {
    set_style("");
    rows_.emplace_back();
    column_ = 0;
  }

  void set_style(const std::string& style) {
    if (coloured_ && style != style_) rows_.back() += concat("\x1b[", style, "m");
    style_ = style;
  }

  std::vector<std::string> rows_{""};
  std::string style_;
  int width_, column_ = 0;
  bool coloured_;
};

}  // namespace

Animation::Animation(std::string lead, std::string sampler, double pace)
    : text_(std::move(lead)),
      sampler_(std::move(sampler)),
      pace_(status_is_shown() ? pace : 0),
      redraws_(status_is_shown() && environment("TERM") != "dumb"),
      coloured_(redraws_ && environment("NO_COLOR").empty()) {
  print_status("");
}

Animation::~Animation() {
  if (!redraws_) return;
  rows_drawn = 0;
  put(concat("\r\x1b[J", kHandBack));
  handle_signals(SIG_DFL);
}

void Animation::show(const Frame& frame) {
  constexpr double kVerdictHold = 3;  // a verification says more than other calls
  const auto wait = [this] { std::this_thread::sleep_for(std::chrono::duration<double>(due_ - now())); };
  calls_ = frame.calls;
  tokens_ += static_cast<int>(frame.committed.size());
  accepted_ += std::max(frame.accepted, 0);
  rejected_ += frame.rejected.empty() ? 0 : 1;
  wait();
  redraws_ ? draw(news(frame)) : log(news(frame));
  for (const std::string& piece : frame.committed) text_ += piece;
  due_ = now() + pace_ * (frame.accepted >= 0 ? kVerdictHold : 1);
  if (frame.is_last) wait();
}

std::string Animation::status() const {
  const auto counted = [](int count, const char* noun) { return concat(count, noun, count == 1 ? "" : "s"); };
  return concat(
      counted(calls_, " call"), ", ", counted(tokens_, " token"),
      accepted_ + rejected_ > 0 ? concat(", ", accepted_, " accepted, ", rejected_, " rejected") : "", " (",
      sampler_, ")");
}

// What follows the older text. Without colour, brackets tell the parts apart.
std::vector<Animation::Span> Animation::news(const Frame& frame) const {
  std::vector<Span> spans;
  for (int i = 0; i < std::ssize(frame.committed); ++i) {
    if (i == frame.accepted && !frame.rejected.empty())
      spans.push_back({coloured_ ? frame.rejected : concat("⟨", frame.rejected, "⟩"), "9;31"});
    spans.push_back({frame.committed[i], i < frame.accepted ? "1;32" : "1"});
  }
  const bool brackets = !coloured_ && !frame.guesses.empty();
  if (brackets) spans.push_back({"⟦"});
  for (const Frame::Guess& guess : frame.guesses) spans.push_back({guess.text, shade(guess)});
  if (brackets) spans.push_back({"⟧"});
  return spans;
}

void Animation::draw(const std::vector<Span>& news) const {
  const TerminalSize size = terminal_size();
  Rows heading(size.columns - 1, coloured_), body(size.columns - 1, coloured_);
  heading.add("   " + status(), "2");  // the terminal echoes ^C into the margin
  body.add(text_, "");
  const int frontier = body.count() - 1;
  for (const Span& span : news) body.add(span.text, span.style);

  // When the text is too tall its start scrolls away, but never the row where it is growing.
  const int room = size.rows - 1, first = std::clamp(body.count() - room, 0, frontier),
            shown = std::min(body.count() - first, room);
  std::string picture = concat(kTakeOver, shown > 0 ? heading[0] : body[frontier]);
  for (int row = first; row < first + shown; ++row) picture += concat("\x1b[K\r\n", body[row]);
  picture += concat("\x1b[J\r", shown > 0 ? concat("\x1b[", shown, "A") : "");
  handle_signals(step_aside);  // every time, for after Ctrl-Z
  rows_drawn = shown + 1;
  put(picture);
}

void Animation::log(const std::vector<Span>& news) const {
  constexpr size_t kOlderBytes = 40;
  size_t start = text_.size() - std::min(text_.size(), kOlderBytes);
  while (start < text_.size() && (text_[start] & 0xc0) == 0x80) ++start;
  std::string line = fmt::format("{:4}  {}{}", calls_, start > 0 ? "…" : "", text_.substr(start));
  for (const Span& span : news) line += span.text;
  print_notice(line);
}

void Detokenizer::start_after(std::span<const Token> prompt) {
  const std::span<const Token> lead = continued(prompt, tokenizer_);
  recent_.assign(lead.begin(), lead.end());
  given_ = tokenizer_.decode(recent_);
}

std::string Detokenizer::rest() const { return text_after(given_, tokenizer_.decode(recent_)); }

// An ending waits if the next token may change it: the U+FFFD of a character that lacks its last bytes, or a
// space that an apostrophe may remove.
std::string Detokenizer::next(Token token) {
  static constexpr std::string_view kUnsettled[] = {"\xef\xbf\xbd", " n '", " n'", " n", " 'v", " 'r", " '"};
  recent_.push_back(token);
  std::string piece = rest();
  const auto* ending = std::ranges::find_if(kUnsettled, [&](auto one) { return piece.ends_with(one); });
  if (ending != std::end(kUnsettled)) {
    piece.resize(piece.size() - ending->size());
    given_ += piece;
  } else if (!piece.empty()) {
    recent_ = {token};  // it stays, because the first token of a text is spelt differently
    given_ = tokenizer_.decode(recent_);
  }
  return piece;
}

void FrameReader::begin(const Draft& draft) {
  if (taken_ == 0) text_.start_after(std::span(draft.tokens).first(draft.prompt));
}

Frame FrameReader::commits(const Draft& draft) {
  begin(draft);
  Frame frame{.calls = draft.calls};
  while (!frame.is_last && draft.prompt + taken_ < draft.length()) {
    const Token token = draft.tokens[draft.prompt + taken_];
    if (token != end_) {
      frame.committed.push_back(text_.next(token));
      ++taken_;
    }
    frame.is_last = token == end_ || taken_ == draft.limit;
  }
  if (frame.is_last && !frame.committed.empty()) frame.committed.back() += text_.rest();
  return frame;
}

Frame FrameReader::whole(const Draft& draft) {
  begin(draft);
  Detokenizer before = text_;
  const int first = draft.prompt + taken_;
  Frame frame = commits(draft);
  const int count = static_cast<int>(frame.committed.size());
  frame.accepted = std::min(draft.accepted, count);
  if (draft.accepted >= 0 && draft.accepted < count && draft.rejected != kNoToken) {
    for (int i = 0; i < draft.accepted; ++i) before.next(draft.tokens[first + i]);
    frame.rejected = spell({draft.rejected}, kNoToken, before);
  }
  if (frame.is_last) return frame;

  Detokenizer after = text_;
  Token previous = kNoToken;
  for (const Guess& guess : draft.guesses) {
    if (taken_ + std::ssize(frame.guesses) == draft.limit) break;
    frame.guesses.push_back({spell(guess, previous, after), guess.noise, guess.confidence});
    previous = guess.token;
  }
  return frame;
}

// A line feed that is in doubt is only a symbol, or the text below it would jump about.
std::string FrameReader::spell(const Guess& guess, Token previous, Detokenizer& text) const {
  if (guess.token == kNoToken) return "░";
  if (guess.token == end_) return previous == end_ ? "·" : "∎";
  std::string piece = text.next(guess.token);
  for (size_t i = 0; guess.confidence < 0.9f && (i = piece.find('\n', i)) != std::string::npos;)
    piece.replace(i, 1, "↵");
  return piece.empty() ? "·" : piece;
}

}  // namespace dlm
