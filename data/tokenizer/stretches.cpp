#include <unicode/uchar.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "data/tokenizer/pipeline.h"

namespace dlm::tokenizer {
namespace {

constexpr size_t kBlock = 64;
using Bytes = uint8_t __attribute__((vector_size(16)));

bool ends_in_space(std::string_view text) {
  const std::string_view tail = text.substr(text.size() - std::min<size_t>(text.size(), U8_MAX_LENGTH));
  auto at = static_cast<int32_t>(tail.size());
  UChar32 last = 0;
  U8_PREV_OR_FFFD(tail.data(), 0, at, last);
  return u_isUWhiteSpace(last);
}

// One bit from each byte of a comparison's result.
uint64_t bits_of(Bytes passed) {
  const auto halves = std::bit_cast<std::array<uint64_t, 2> >(passed);
  const auto gather = [](uint64_t half) { return (half & 0x8080808080808080) * 0x0002040810204081 >> 56; };
  return gather(halves[0]) | gather(halves[1]) << 8;
}

// Bit i is set if a word is sure to start at byte i + 1 of the block.
uint64_t cuts_in(const char* block, WordRule rule) {
  const auto is_digit = [](Bytes c) { return c - '0' < 10; };
  const auto is_letter = [](Bytes c) { return (c | ' ') - 'a' < 26; };
  uint64_t cuts = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < kBlock; i += sizeof(Bytes)) {
    Bytes last, first, second;
    std::memcpy(&last, block + i, sizeof last);
    std::memcpy(&first, block + i + 1, sizeof first);
    std::memcpy(&second, block + i + 2, sizeof second);
    auto found = (first == ' ') & ((last > ' ') | is_letter(second));
    if (rule.pattern != WordRule::kQwen && rule.pattern != WordRule::kLlama)
      found |= (last > ' ') & (first == '\n');
    if (rule.pattern != WordRule::kWhitespaceSplit)  // punctuation after a letter
      found |= is_letter(last) & (first - '!' < 94) & ~is_letter(first) & ~is_digit(first) & (first != '_');
    if (rule.digits == WordRule::kSingly) found |= (is_digit(last) & (first != 0)) | is_digit(first);
    cuts |= bits_of(std::bit_cast<Bytes>(found)) << i;
  }
  return cuts;
}

}  // namespace

void for_each_stretch(std::string_view text, WordRule rule,
                      const std::function<void(std::span<const std::string_view>)>& take) {
  thread_local std::array<std::string_view, kMostStretches> kept;  // clearing it would slow short texts
  std::string_view* stretches = kept.data();
  size_t start = 0, count = 0;
  char padded[kBlock + 2];
  for (size_t at = 0; rule.pattern != WordRule::kWhole && at < text.size(); at += kBlock) {
    const bool is_last = at + sizeof padded > text.size();
    if (is_last) std::fill(padded + text.copy(padded, sizeof padded, at), std::end(padded), 0);
    for (uint64_t cuts = cuts_in(is_last ? padded : &text[at], rule); cuts != 0; cuts &= cuts - 1) {
      const std::string_view stretch(&text[start], at + std::countr_zero(cuts) + 1 - start);
      if ((stretch.back() & 0x80) != 0 && ends_in_space(stretch)) continue;  // cuts_in knows only ASCII's
      stretches[count++] = stretch;
      start += stretch.size();
    }
    if (count + kBlock >= kMostStretches) take({stretches, std::exchange(count, 0)});
  }
  if (start < text.size()) stretches[count++] = text.substr(start);
  take({stretches, count});
}

}  // namespace dlm::tokenizer
