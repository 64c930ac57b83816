// The package knows some 140 characters that are newer than ICU 72, and ICU's normaliser cannot be told of
// them. So ICU gives the facts about each character, and the ordering and the joining are done here.
#include "data/tokenizer/unicode_forms.h"

#include <unicode/normalizer2.h>
#include <unicode/uchar.h>

#include <algorithm>
#include <span>
#include <utility>

#include "data/tokenizer/unicode.h"

namespace dlm::tokenizer {
namespace {

struct Range {
  char32_t first, last, value;
};

struct Composition {
  char32_t code, first, second;
};

// The value is the lower case of the first.
constexpr Range kNewCapitals[] = {
    {0x1c89, 0x1c89, 0x1c8a},    {0xa7cb, 0xa7cb, 0x264},     {0xa7cc, 0xa7cc, 0xa7cd},
    {0xa7ce, 0xa7ce, 0xa7cf},    {0xa7d2, 0xa7d2, 0xa7d3},    {0xa7d4, 0xa7d4, 0xa7d5},
    {0xa7da, 0xa7da, 0xa7db},    {0xa7dc, 0xa7dc, 0x19b},     {0xa7dd, 0xa7dd, 0x277},
    {0xa7e2, 0xa7e2, 0x27c},     {0xab6c, 0xab6d, 0xab4b},    {0x10d50, 0x10d65, 0x10d70},
    {0x16ea0, 0x16eb8, 0x16ebb}, {0x1df40, 0x1df40, 0x1df41}, {0x1df48, 0x1df48, 0x1df49},
    {0x1df4a, 0x1df4a, 0x1df4b}, {0x1df4d, 0x1df4d, 0x1df4e}, {0x1df51, 0x1df51, 0x1df52},
    {0x1df68, 0x1df68, 0x1df69}, {0x1df6a, 0x1df6a, 0x1df6b}, {0x1df6c, 0x1df6c, 0x1df6d},
    {0x1df6e, 0x1df6e, 0x1df6f}, {0x1df72, 0x1df72, 0x1df73}, {0x1df74, 0x1df74, 0x1df75},
    {0x1df76, 0x1df76, 0x1df77}, {0x1df78, 0x1df78, 0x1df79}, {0x1df7a, 0x1df7a, 0x1df7b},
    {0x1df7c, 0x1df7c, 0x1df7d}, {0x1df7e, 0x1df7e, 0x1df7f}};
constexpr Range kNewCombiningClasses[] = {
    {0x897, 0x897, 230},     {0x1acf, 0x1adc, 230},   {0x1add, 0x1add, 220},   {0x1ae0, 0x1ae5, 230},
    {0x1ae6, 0x1ae6, 220},   {0x1ae7, 0x1aea, 230},   {0x1aeb, 0x1aeb, 234},   {0x10d69, 0x10d6d, 230},
    {0x10efa, 0x10efb, 220}, {0x113ce, 0x113d0, 9},   {0x1612f, 0x1612f, 9},   {0x1e5ee, 0x1e5ee, 230},
    {0x1e5ef, 0x1e5ef, 220}, {0x1e6e3, 0x1e6e3, 230}, {0x1e6e6, 0x1e6e6, 230}, {0x1e6ee, 0x1e6ef, 230},
    {0x1e6f5, 0x1e6f5, 230}};
constexpr Composition kNewCompositions[] = {
    {0x105c9, 0x105d2, 0x307},   {0x105e4, 0x105da, 0x307},   {0x11383, 0x11382, 0x113c9},
    {0x11385, 0x11384, 0x113bb}, {0x1138e, 0x1138b, 0x113c2}, {0x11391, 0x11390, 0x113c9},
    {0x113c5, 0x113c2, 0x113c2}, {0x113c7, 0x113c2, 0x113b8}, {0x113c8, 0x113c2, 0x113c9},
    {0x16121, 0x1611e, 0x1611e}, {0x16122, 0x1611e, 0x16129}, {0x16123, 0x1611e, 0x1611f},
    {0x16124, 0x16129, 0x1611f}, {0x16125, 0x1611e, 0x16120}, {0x16126, 0x16121, 0x1611f},
    {0x16127, 0x16122, 0x1611f}, {0x16128, 0x16121, 0x16120}, {0x16d68, 0x16d67, 0x16d67},
    {0x16d69, 0x16d63, 0x16d67}, {0x16d6a, 0x16d69, 0x16d67}};

const Range* find_range(std::span<const Range> ranges, char32_t code) {
  if (code < ranges[0].first) return nullptr;
  const auto range = std::ranges::lower_bound(ranges, code, {}, &Range::last);
  return range != ranges.end() && range->first <= code ? &*range : nullptr;
}

const icu::Normalizer2& forms() {
  static UErrorCode status = U_ZERO_ERROR;
  static const icu::Normalizer2* const nfc = icu::Normalizer2::getNFCInstance(status);
  return *nfc;
}

// Whether NFC may change it, move it or join it to what comes before.
bool is_unstable(char32_t code) {
  static const icu::UnicodeSet unstable = [] {
    icu::UnicodeSet set;
    set.addAll(character_set("[:^NFC_QC=Y:][:^ccc=0:]", "15.0"));
    for (const Range& marks : kNewCombiningClasses)
      set.add(static_cast<UChar32>(marks.first), static_cast<UChar32>(marks.last));
    for (const Composition& entry : kNewCompositions)
      set.add(static_cast<UChar32>(entry.code)).add(static_cast<UChar32>(entry.second));
    set.freeze();
    return set;
  }();
  return unstable.contains(static_cast<UChar32>(code));
}

uint32_t combining_class(char32_t code) {
  if (!is_unstable(code)) return 0;
  const Range* marks = find_range(kNewCombiningClasses, code);
  return marks ? marks->value : forms().getCombiningClass(static_cast<UChar32>(code));
}

void append_decomposition(char32_t code, std::u32string& text) {
  const auto* entry = code < kNewCompositions[0].code
                          ? kNewCompositions
                          : std::ranges::lower_bound(kNewCompositions, code, {}, &Composition::code);
  icu::UnicodeString parts;
  if (entry != std::end(kNewCompositions) && entry->code == code) {
    append_decomposition(entry->first, text);
    text += entry->second;
  } else if (forms().getDecomposition(static_cast<UChar32>(code), parts)) {
    for (int i = 0; i < parts.length(); i = parts.moveIndex32(i, 1))
      text += static_cast<char32_t>(parts.char32At(i));
  } else {
    text += code;
  }
}

// Negative if the two do not join.
UChar32 compose_pair(char32_t first, char32_t second) {
  if (!is_unstable(second)) return -1;
  for (const Composition& entry : kNewCompositions) {
    if (entry.first == first && entry.second == second) return static_cast<UChar32>(entry.code);
  }
  return forms().composePair(static_cast<UChar32>(first), static_cast<UChar32>(second));
}

}  // namespace

void decompose(std::u32string& text) {
  std::u32string parts;
  parts.reserve(text.size() + 4);
  for (const char32_t code : text) append_decomposition(code, parts);
  text = std::move(parts);
  for (auto end = text.begin(); end != text.end();) {
    const auto start = std::find_if(end, text.end(), combining_class);
    end = std::find_if_not(start, text.end(), combining_class);
    if (end - start > 1) std::ranges::stable_sort(start, end, {}, combining_class);
  }
}

void compose(std::u32string& text) {
  if (std::ranges::none_of(text, is_unstable)) return;
  decompose(text);
  size_t base = std::u32string::npos;  // the place of the last character that is no mark
  for (const char32_t code : std::exchange(text, {})) {
    const uint32_t own_class = combining_class(code);
    const bool reaches_base =
        base < text.size() && (base + 1 == text.size() || combining_class(text.back()) < own_class);
    if (const UChar32 joined = reaches_base ? compose_pair(text[base], code) : -1; joined >= 0) {
      text[base] = joined;
      continue;
    }
    if (own_class == 0) base = text.size();
    text += code;
  }
}

void lower_case(std::u32string& text) {
  std::u32string lower;
  lower.reserve(text.size());
  for (const char32_t code : text) {
    const Range* capitals = find_range(kNewCapitals, code);
    lower += capitals ? capitals->value + code - capitals->first
                      : static_cast<char32_t>(u_tolower(static_cast<UChar32>(code)));
    if (code == U'\u0130') lower += U'\u0307';  // the one capital whose lower case is two characters
  }
  text = std::move(lower);
}

}  // namespace dlm::tokenizer
