#include "ops/matmul/cpu_packed.h"

#include <array>

#include "engine/cpu/simd_math.h"

namespace dlm::DLM_SIMD {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using HalfShorts = int16_t __attribute__((vector_size(2 * kLanes)));
using QuarterBytes = int8_t __attribute__((vector_size(kLanes)));

// Whether bytes multiply faster than 16-bit integers do. Plain AVX2 takes as many instructions for either.
#if defined(DLM_SIMD_BF16) || defined(DLM_SIMD_NEON)
constexpr bool kHasBytes = true;
#else
constexpr bool kHasBytes = false;
#endif

// A word of the weight takes kSteps steps along the depth, each with one word of A.
struct Bf16Steps {
  static constexpr int kSteps = kHasPairs ? 1 : 2;
  using Sums = Floats;

  DLM_INLINE static Words part(Words b, int step) {
    return kHasPairs ? b : step == 0 ? b << 16 : b & 0xffff0000;
  }
  DLM_INLINE static Sums add(const Word* a, Words b, Sums sums) { return add_product<kHasPairs>(a, b, sums); }
};

struct Int8Steps {
  static constexpr int kSteps = kHasBytes ? 1 : 2;
  // AVX-512 wants one side unsigned, so its weights are larger by this much.
  static constexpr Word kOffset = kHasBytes && kLanes == 16 ? 128 : 0;
  using Sums = Words;

  DLM_INLINE static Words part(Words b, int step) {
    return kHasBytes ? b ^ kOffset * 0x01010101
                     : bits_as<Words>(bits_as<Shorts>(step == 0 ? b << 8 : b) >> 8);
  }
  // Adds four products of bytes to each lane, or two of 16-bit integers.
  DLM_INLINE static Sums add(const Word* word, Words b, Sums sums) {
    Word integers = 0;
    std::memcpy(&integers, word, sizeof integers);
    const Words a = Words{} + integers;
#if defined(DLM_SIMD_BF16)
    return bits_as<Words>(
        _mm512_dpbusd_epi32(bits_as<__m512i>(sums), bits_as<__m512i>(b), bits_as<__m512i>(a)));
#elif defined(DLM_SIMD_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return bits_as<Words>(vdotq_s32(bits_as<int32x4_t>(sums), bits_as<int8x16_t>(a), bits_as<int8x16_t>(b)));
#elif defined(DLM_SIMD_NEON)
    const auto x = bits_as<int8x16_t>(a), y = bits_as<int8x16_t>(b);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return bits_as<Words>(vpadalq_s16(bits_as<int32x4_t>(sums), pairs));
#elif DLM_SIMD_BITS == 512
    return sums + bits_as<Words>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif DLM_SIMD_BITS == 256
    sums += bits_as<Words>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
    asm volatile("" : "+x"(sums));  // or GCC takes all the products first, and runs out of registers
    return sums;
#else
    const auto low = [](Words x) { return bits_as<Ints>(x << 16) >> 16; };
    return sums + bits_as<Words>(low(a) * low(b) + (bits_as<Ints>(a) >> 16) * (bits_as<Ints>(b) >> 16));
#endif
  }
};

DLM_INLINE void store_bytes(Word* target, Ints x) {
  const auto bytes = __builtin_convertvector(x, QuarterBytes);
  std::memcpy(target, &bytes, sizeof bytes);
}

// Each four lanes in the order 0, 2, 1, 3, in which two shifts part a word of the weight.
template <int... kLane>
DLM_INLINE Ints in_pairs(Ints x, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(x, x, (kLane / 4 * 4 + kLane % 2 * 2 + kLane / 2 % 2)...);
}

struct Tile {
  const Word* a;
  int64_t row_step;
  const Word* b;
  int64_t words;                // of each of its columns
  uintptr_t ahead, ahead_step;  // what to prefetch, which may lie past the weight's end
  float* c;
  int64_t c_stride;
};

// As many sums as the registers hold. One or two rows take more columns, or each sum would wait for its last.
constexpr int kMostRows = kLanes == 16 ? 12 : 5;
constexpr int vectors_for(int64_t rows) { return kLanes < 16 && rows <= 2 ? 4 : 2; }

template <class Steps, int kRows>
void multiply_tile(const Tile& tile) {
  constexpr int kVectors = vectors_for(kRows);
  typename Steps::Sums sums[kRows * kVectors] = {};
  const Word *a = tile.a, *b = tile.b;
  uintptr_t ahead = tile.ahead;
  for (const Word* end = b + tile.words * kPackedRows; b != end; b += kPackedRows, ahead += tile.ahead_step) {
#pragma GCC unroll 2
    for (int line = 0; line < kVectors * kLanes; line += 16) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const Word*>(ahead) + line, 0, 3);
    }
#pragma GCC unroll 2
    for (int step = 0; step < Steps::kSteps; ++step, ++a) {
      Words parts[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        parts[v] = Steps::part(load_lanes<Words>(b + v * kLanes, kLanes), step);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i)
        sums[i] = Steps::add(a + i / kVectors * tile.row_step, parts[i % kVectors], sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i)
    store_lanes(tile.c + i / kVectors * tile.c_stride + i % kVectors * kLanes, kLanes, sums[i]);
}

template <class Steps, int... kRow>
constexpr auto tile_kernels(std::integer_sequence<int, kRow...>) {
  return std::array{multiply_tile<Steps, kRow + 1>...};
}
template <class Steps>
constexpr auto kTileKernels = tile_kernels<Steps>(std::make_integer_sequence<int, kMostRows>());

}  // namespace

LeftWords::LeftWords(Cpu& cpu, const View& a, DType weight) : depth_(a.cols) {
  const bool rounds = weight == DType::kPackedI8;
  // The spare vector keeps long rows out of each other's sets in the cache.
  words_ = Tensor(cpu, a.rows, (kHasPairs && !rounds ? depth_ / 2 : depth_) + kLanes, DType::kI32);
  if (rounds) roundings_.resize(a.rows);
  cpu.for_rows(a.rows, a.cols, [&](int64_t n) {
    const Row row(a, n);
    if (rounds) {
      roundings_[n] = round_row(row, words_of(n));
      return;
    }
    const Row copy({words_of(n), 1, depth_, depth_, kHasPairs ? DType::kBf16 : DType::kF32}, 0);
    for (int64_t k = 0; k < depth_; k += kLanes) copy.store(k, kLanes, row.load(k, kLanes));
  });
}

// A pretrained model has a few very large activations, so the integers have 16 bits. Where bytes are faster,
// the scale lets all but those few fit in one. The row is then its low bytes, its high bytes, and the places
// of the words whose high bytes are not all zero.
LeftWords::Rounding LeftWords::round_row(const Row& row, Word* words) const {
  constexpr float kUsual = 5;  // times the mean size, up to which a value fits in a byte
  Floats top{}, sizes{};
  for (int64_t k = 0; k < depth_; k += kLanes) {
    const Floats x = row.load(k, kLanes), size = max(x, -x);
    top = max(size, top);
    sizes += size;
  }
  const float largest = std::max(1e-30f, max(top)), mean = sum(sizes) / static_cast<float>(depth_);
  auto limit =
      static_cast<float>(std::min<int64_t>(127 * 257, INT32_MAX / (127 * depth_)));  // no sum overflows
  if (kHasBytes) limit = std::min(limit, 127 * std::max(1.f, largest / (kUsual * mean)));
  const int64_t count = depth_ / 4;
  Word *high = words + count, *places = high + count;
  Ints sums{};
  for (int64_t k = 0; k < depth_; k += kLanes) {
    const Ints rounded =
        bits_as<Ints>(bits_as<Words>(row.load(k, kLanes) * (limit / largest) + kRounder) << 16) >> 16;
    sums += rounded;
    if (kHasBytes) {
      store_bytes(words + k / 4, rounded);
      store_bytes(high + k / 4, (rounded + 128) >> 8);
    } else {
      const Ints ordered = in_pairs(rounded, std::make_integer_sequence<int, kLanes>());
      store_lanes(words + k / 2, kLanes, __builtin_convertvector(ordered, HalfShorts));
    }
  }
  Rounding rounding{largest / limit + 0 * mean, 0, 0};  // NaN if a value is not finite
  for (int lane = 0; lane < kLanes; ++lane) rounding.sum += sums[lane];
  for (int64_t k = 0; kHasBytes && k < count; ++k) {
    places[rounding.excess] = k;
    rounding.excess += high[k] != 0 ? 1 : 0;
  }
  return rounding;
}

// Adds the high bytes' products to the integer sums in `c`, and scales them.
void LeftWords::finish_row(int64_t n, const Word* panel, float* c) const {
  constexpr int kVectors = kPackedRows / kLanes;
  const Rounding& rounding = roundings_[n];
  const int64_t count = depth_ / 4;
  const Word *high = words_of(n) + count, *places = high + count;
  Words excess[kVectors] = {};
  for (const Word place : std::span(places, rounding.excess)) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const auto b = load_lanes<Words>(panel + place * kPackedRows + v * kLanes, kLanes);
      excess[v] = Int8Steps::add(high + place, Int8Steps::part(b, 0), excess[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    const Words sums =
        load_lanes<Words>(c + v * kLanes, kLanes) + (excess[v] << 8) - Int8Steps::kOffset * rounding.sum;
    const auto scales = load_lanes<Floats>(panel + count * kPackedRows + v * kLanes, kLanes);
    store(c + v * kLanes, __builtin_convertvector(bits_as<Ints>(sums), Floats) * scales * rounding.scale);
  }
}

// Each tile is a pass over the panel. The weight is fetched at an even pace through all of them, and just so
// far ahead that the first pass finds all that it needs.
void LeftWords::multiply(int64_t first_row, int64_t rows, const void* panel, float* c,
                         int64_t c_stride) const {
  constexpr uintptr_t kLead = 8192, kStepBytes = kPackedRows * sizeof(Word);
  const bool rounds = !roundings_.empty();
  const auto& kernels = rounds ? kTileKernels<Int8Steps> : kTileKernels<Bf16Steps>;
  const int64_t words = depth_ / (rounds ? 4 : 2), strips = ceil_div(rows, kMostRows),
                width = vectors_for(rows) * kLanes, passes = strips * kPackedRows / width;
  const uintptr_t pace = kStepBytes / passes;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(panel) + words * (kStepBytes - pace) + kLead;
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t r = rows * strip / strips, height = rows * (strip + 1) / strips - r;
    for (int64_t column = 0; column < kPackedRows; column += width, ahead += words * pace) {
      kernels[height - 1]({words_of(first_row + r), words_.cols(), static_cast<const Word*>(panel) + column,
                           words, ahead, pace, c + r * c_stride + column, c_stride});
    }
  }
  for (int64_t r = 0; rounds && r < rows; ++r)
    finish_row(first_row + r, static_cast<const Word*>(panel), c + r * c_stride);
}

}  // namespace dlm::DLM_SIMD
