#include "data/readers/text_stream.h"

#include <fmt/format.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <span>
#include <utility>

#include "data/readers/unpack.h"
#include "data/tokenizer/unicode.h"
#include "engine/error.h"

namespace dlm {
namespace {

constexpr size_t kChunk = size_t{64} << 10;
constexpr const char* kZeros =
    "zero bytes stand in place of text: the file is damaged, or was not fetched whole";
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

TextStream::TextStream(std::string name, ReadBytes read)
    : name_(std::move(name)), read_(std::move(read)), raw_(kChunk, 0) {}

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
  constexpr char kHole[16] = {};  // as a download that broke off, or a crash, leaves in a file
  if (const size_t at = text_.find(kHole, from - std::min(from, sizeof kHole), sizeof kHole);
      at != std::string::npos)
    fail(line_ + std::ranges::count(text_.substr(0, at), '\n'), kZeros);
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

std::string_view field_text(std::string_view text) {
  const std::string_view inner = trimmed(text);
  if (text.starts_with(kUtf8Mark)) text.remove_prefix(kUtf8Mark.size());
  const bool is_laid_out =
      text.starts_with("  ") || text.starts_with('\t') || text.find('\n') != std::string_view::npos;
  return is_laid_out && !inner.empty() ? text : inner;
}

std::string_view take_line(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find('\n'));
  rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  return line;
}

namespace {

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

// The likeliest encoding whose name starts with `family`, if ICU is at least this sure of it, out of 100.
std::string detect(std::string_view bytes, std::string_view family, int confidence) {
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  ucsdet_setText(detector.getAlias(), bytes.data(), static_cast<int32_t>(bytes.size()), &status);
  int32_t count = 0;
  const UCharsetMatch** matches = ucsdet_detectAll(detector.getAlias(), &count, &status);
  for (const UCharsetMatch* match : std::span(matches, count)) {
    const std::string_view name = ucsdet_getName(match, &status);
    if (name.starts_with(family) && ucsdet_getConfidence(match, &status) >= confidence)
      return std::string(name);
  }
  return "";
}

}  // namespace

std::optional<std::string> Decoder::decode(std::string_view bytes, bool last, std::string& text) {
  if (from_) return convert(bytes, last, text);
  std::string chunk = std::exchange(waiting_, {}).append(bytes);
  const size_t tail = std::find_if(chunk.rbegin(), chunk.rend(), is_ascii) - chunk.rbegin();
  if (!last && tail < U8_MAX_LENGTH) waiting_ = chunk.substr(chunk.size() - tail);
  const std::string_view settled(chunk.data(), chunk.size() - waiting_.size());
  if (auto fault = choose(settled)) {
    text.append(settled.begin(),
                std::ranges::find_if(settled, [](char byte) { return byte == 0 || !is_ascii(byte); }));
    return fault;
  }
  if (encoding_.empty()) {
    text += settled;
    return std::nullopt;
  }
  UErrorCode status = U_ZERO_ERROR;
  from_.reset(ucnv_open(encoding_.c_str(), &status), ucnv_close);
  to_.reset(ucnv_open("UTF-8", &status), ucnv_close);
  ucnv_setToUCallBack(from_.get(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  expect(U_SUCCESS(status), "ICU cannot convert from ", encoding_, ": ", u_errorName(status));
  return convert(chunk, last, text);
}

std::optional<std::string> Decoder::choose(std::string_view bytes) {
  constexpr const char* kBinary = "this is a binary file, not text";
  if (!bytes.empty() && std::exchange(at_start_, false)) {
    UErrorCode status = U_ZERO_ERROR;
    const std::string_view head = bytes.substr(0, 1024);
    const char* marked =
        ucnv_detectUnicodeSignature(head.data(), static_cast<int32_t>(head.size()), nullptr, &status);
    const size_t zeros = std::ranges::count(head, 0);
    if (marked || zeros > std::max<size_t>(1, head.size() / 32)) {
      encoding_ = marked ? marked : detect(head, "UTF-", 20);
      return encoding_.empty() || (!marked && encoding_ == "UTF-8") ? std::optional(kBinary) : std::nullopt;
    }
  }
  if (!guesses) return std::nullopt;
  // ICU's detector weighs words, and would take English with a few UTF-8 characters for Latin-1.
  int64_t valid = 0, lone = 0, in_runs = 0;
  for (size_t i = std::ranges::find_if_not(bytes, is_ascii) - bytes.begin(); i < bytes.size();) {
    const auto [code, size] = tokenizer::first_character(bytes.substr(i));
    const bool broken = code == tokenizer::kReplacement && !bytes.substr(i).starts_with("\ufffd");
    if (code >= 0x80) ++(!broken ? valid : i > 0 && !is_ascii(bytes[i - 1]) ? in_runs : lone);
    i += size;
  }
  if (valid >= lone + in_runs) {
    if (valid > 0) encoding_ = "UTF-8";
    return std::nullopt;
  }
  if (bytes.find('\0') != std::string_view::npos) return kBinary;
  // Western languages have their other letters one at a time; other alphabets have them in runs.
  const std::string likeliest = detect(bytes, "", 25);
  const bool western = likeliest.empty() || likeliest == "ISO-8859-1" || likeliest == "windows-1252";
  if (western && in_runs <= lone) {
    encoding_ = "windows-1252";
    return std::nullopt;
  }
  return concat("this is neither Unicode nor Windows-1252: save it as UTF-8, or convert it with iconv -f ",
                western ? "ENCODING" : likeliest, " -t utf-8");
}

std::optional<std::string> Decoder::convert(std::string_view bytes, bool last, std::string& text) {
  constexpr size_t kMostGrowth = 3;
  const size_t start = text.size();
  text.resize(start + kMostGrowth * (bytes.size() + U8_MAX_LENGTH));
  char* out = text.data() + start;
  const char* in = bytes.data();
  UChar pivot[1024], *pivot_in = pivot, *pivot_out = pivot;  // a call empties it, since the output has room
  UErrorCode status = U_ZERO_ERROR;
  ucnv_convertEx(to_.get(), from_.get(), &out, text.data() + text.size(), &in, in + bytes.size(), pivot,
                 &pivot_in, &pivot_out, std::end(pivot), false, last, &status);
  text.resize(out - text.data());
  if (U_SUCCESS(status)) return std::nullopt;
  icu::UnicodeString(pivot_in, static_cast<int32_t>(pivot_out - pivot_in)).toUTF8String(text);
  char broken[32] = {};
  int8_t size = sizeof broken;
  status = U_ZERO_ERROR;
  ucnv_getInvalidChars(from_.get(), broken, &size, &status);
  return fmt::format(
      "byte 0x{:02X} is not {}, though other text here is: the file is damaged, or mixes encodings",
      static_cast<uint8_t>(broken[0]), encoding_);
}

}  // namespace dlm
