#include "ops/matmul/cpu_packed.h"

#include <array>

#include "engine/cpu/simd_math.h"

namespace dlm::DLM_SIMD {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using HalfShorts = int16_t __attribute__((vector_size(2 * kLanes)));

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
  static constexpr int kSteps = 2;
  using Sums = Ints;

  DLM_INLINE static Words part(Words b, int step) {
    return bits_as<Words>(bits_as<Shorts>(step == 0 ? b << 8 : b) >> 8);
  }
  // Adds two products of 16-bit integers to each lane.
  DLM_INLINE static Sums add(const Word* word, Words b, Sums sums) {
    Word pair = 0;
    std::memcpy(&pair, word, sizeof pair);
    const Words a = Words{} + pair;
#if DLM_SIMD_BITS == 512 && defined(__AVX512VNNI__)
    return bits_as<Ints>(
        _mm512_dpwssd_epi32(bits_as<__m512i>(sums), bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif DLM_SIMD_BITS == 512
    return sums + bits_as<Ints>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif DLM_SIMD_BITS == 256
    sums += bits_as<Ints>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
    asm volatile("" : "+x"(sums));  // or GCC takes all the products first, and runs out of registers
    return sums;
#else
    const auto low = [](Words x) { return bits_as<Ints>(x << 16) >> 16; };
    return sums + low(a) * low(b) + (bits_as<Ints>(a) >> 16) * (bits_as<Ints>(b) >> 16);
#endif
  }
};

struct Tile {
  const Word* a;
  int64_t row_step;
  const float* scales;  // of A's rows, for 8 bits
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
  for (int i = 0; i < kRows * kVectors; ++i) {
    const int r = i / kVectors, column = i % kVectors * kLanes;
    Floats result = __builtin_convertvector(sums[i], Floats);
    if (std::is_same_v<Steps, Int8Steps>)
      result = result * load_lanes<Floats>(b + column, kLanes) * tile.scales[r];
    store(tile.c + r * tile.c_stride + column, result);
  }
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
  words_ = Tensor(cpu, a.rows, (rounds || kHasPairs ? depth_ / 2 : depth_) + kLanes, DType::kI32);
  if (rounds) scales_ = Tensor(cpu, a.rows, 1);
  cpu.for_rows(a.rows, a.cols, [&](int64_t n) {
    const Row row(a, n);
    if (rounds) return round_row(row, n);
    const Row copy({words_of(n), 1, depth_, depth_, kHasPairs ? DType::kBf16 : DType::kF32}, 0);
    for (int64_t k = 0; k < depth_; k += kLanes) copy.store(k, kLanes, row.load(k, kLanes));
  });
}

void LeftWords::round_row(const Row& row, int64_t n) const {
  const auto limit =
      static_cast<float>(std::min<int64_t>(INT16_MAX, INT32_MAX / (127 * depth_)));  // no sum overflows
  Floats top{}, zero_if_finite{};
  for (int64_t k = 0; k < depth_; k += kLanes) {
    const Floats x = row.load(k, kLanes);
    top = max(max(x, -x), top);
    zero_if_finite += 0 * x;
  }
  const float largest = std::max(1e-30f, max(top));
  for (int64_t k = 0; k < depth_; k += kLanes) {
    const auto rounded = bits_as<Ints>(row.load(k, kLanes) * (limit / largest) + kRounder);
    store_lanes(words_of(n) + k / 2, kLanes, __builtin_convertvector(rounded, HalfShorts));
  }
  scales_.view().put(n, 0, largest / limit + sum(zero_if_finite));
}

// Each tile is a pass over the panel. The weight is fetched at an even pace through all of them, and just so
// far ahead that the first pass finds all that it needs.
void LeftWords::multiply(int64_t first_row, int64_t rows, const void* panel, float* c,
                         int64_t c_stride) const {
  constexpr uintptr_t kLead = 8192, kStepBytes = kPackedRows * sizeof(Word);
  const auto& kernels = scales_ ? kTileKernels<Int8Steps> : kTileKernels<Bf16Steps>;
  const int64_t words = depth_ / (scales_ ? 4 : 2), strips = ceil_div(rows, kMostRows),
                width = vectors_for(rows) * kLanes, passes = strips * kPackedRows / width;
  const uintptr_t pace = kStepBytes / passes;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(panel) + words * (kStepBytes - pace) + kLead;
  for (int64_t strip = 0; strip < strips; ++strip) {
    const int64_t r = rows * strip / strips, height = rows * (strip + 1) / strips - r;
    for (int64_t column = 0; column < kPackedRows; column += width, ahead += words * pace) {
      kernels[height - 1]({words_of(first_row + r), words_.cols(),
                           scales_ ? scales_.view().row<float>(first_row + r) : nullptr,
                           static_cast<const Word*>(panel) + column, words, ahead, pace,
                           c + r * c_stride + column, c_stride});
    }
  }
}

}  // namespace dlm::DLM_SIMD
