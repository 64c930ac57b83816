#include "data/readers/decoder.h"

#include <fmt/format.h>
#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <span>
#include <utility>

#include "data/tokenizer/unicode.h"
#include "engine/error.h"

namespace dlm {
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
