#include "ops/matmul/cpu_tile.h"

#include <array>

namespace dlm::DLM_SIMD {
namespace {

#ifdef DLM_SIMD_BF16
DLM_INLINE Words narrow_both(Floats first, Floats second) {
  return bits_as<Words>(_mm512_cvtne2ps_pbh(second, first));
}

// Lane i holds even[i] in its low half and odd[i] in its high half.
DLM_INLINE Words pair_up(Floats even, Floats odd, bool are_bf16) {
  if (are_bf16) return bits_as<Words>(even) >> 16 | bits_as<Words>(odd);
  const Ints order = lane_numbers() * 0x10001 + (kLanes << 16);
  return bits_as<Words>(
      _mm512_permutexvar_epi16(bits_as<__m512i>(order), bits_as<__m512i>(narrow_both(even, odd))));
}

// Up to 2·kLanes values of one row, from column c on.
DLM_INLINE Words load_pairs(const View& view, int64_t r, int64_t c) {
  const int count = static_cast<int>(std::min<int64_t>(view.cols - c, 2 * kLanes));
  if (view.dtype == DType::kBf16)
    return bits_as<Words>(_mm512_maskz_loadu_epi16(~0U >> (32 - count), view.row<uint16_t>(r) + c));
  const float* values = view.row<float>(r) + c;
  return narrow_both(load(values, std::min(count, kLanes)),
                     count > kLanes ? load(values + kLanes, count - kLanes) : Floats{});
}
#else
Words pair_up(Floats, Floats, bool) { __builtin_unreachable(); }
Words load_pairs(const View&, int64_t, int64_t) { __builtin_unreachable(); }
#endif

// Up to kLanes words of one row, from word k on.
DLM_INLINE Words load_words(const View& view, int64_t r, int64_t k, bool pairs) {
  if (kHasPairs && pairs) return load_pairs(view, r, 2 * k);
  return bits_as<Words>(Row(view, r).load(k, static_cast<int>(std::min<int64_t>(view.cols - k, kLanes))));
}

template <bool kPairs, int kRows, int kVectors>
void multiply_tile(const Left& a, const Word* panel, int64_t words, float* c, int64_t c_stride, bool add) {
  Floats sums[kRows][kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        add ? load(c + i / kVectors * c_stride + i % kVectors * kLanes) : Floats{};
  }
  const Word* column = a.words;
  const int64_t row_step = a.row_step, depth_step = a.depth_step;
#pragma GCC unroll 4
  for (const Word* end = panel + words * kPanel; panel != end; column += depth_step, panel += kPanel) {
    Words b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b[v] = load_lanes<Words>(panel + v * kLanes, kLanes);
#pragma GCC unroll 32
    for (int i = 0; i < kRows * kVectors; ++i) {
      Floats& sum = sums[i / kVectors][i % kVectors];
      sum = add_product<kPairs>(column + i / kVectors * row_step, b[i % kVectors], sum);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(c + i / kVectors * c_stride + i % kVectors * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

constexpr int kMostRows = 8;
constexpr int tallest_tile(int vectors) { return std::min(kMostRows, kTileRows * kTileVectors / vectors); }

// A kernel for every tile that fits the registers, at (vectors - 1)·kMostRows + rows - 1.
template <bool kPairs, int... kIndex>
constexpr auto tile_kernels(std::integer_sequence<int, kIndex...>) {
  return std::array{
      multiply_tile<kPairs, std::min(kIndex % kMostRows + 1, tallest_tile(kIndex / kMostRows + 1)),
                    kIndex / kMostRows + 1>...};
}
template <bool kPairs>
constexpr auto kTileKernels =
    tile_kernels<kPairs>(std::make_integer_sequence<int, kMostRows * kTileVectors>());

// ---- Reading a transposed B. A quad is 16 bytes of a row; processors shuffle cheaply within one.

constexpr int64_t kQuad = 16;

// A quad from every fourth row.
DLM_INLINE Words load_quads(const char* first, [[maybe_unused]] int64_t row_bytes) {
#if DLM_SIMD_BITS > 128
  const auto quad = [&](int i) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(first + 4 * row_bytes * i));
  };
#endif
#if DLM_SIMD_BITS == 512
  __m512i quads{};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) quads = _mm512_mask_broadcast_i32x4(quads, 0xf << 4 * i, quad(i));
  return bits_as<Words>(quads);
#elif DLM_SIMD_BITS == 256
  return bits_as<Words>(_mm256_set_m128i(quad(1), quad(0)));
#else
  return load_lanes<Words>(first, kLanes);
#endif
}

// Within each quad: runs of kRun words from a and b in turn, from word kFirst on.
template <int kRun, int kFirst, int... kLane>
DLM_INLINE Words zip(Words a, Words b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(
      a, b, (kLane / 4 * 4 + kFirst + kLane % 4 / (2 * kRun) + kLane % kRun + kLane / kRun % 2 * kLanes)...);
}

// Calls use(k, words) with the k-th word of one quad of kLanes rows, a row to a lane. With kWiden the quad's
// eight bf16 values each become a word.
template <bool kWiden, class Use>
DLM_INLINE void for_quad_columns(const char* first, int64_t row_bytes, const Use& use) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  Words rows[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) rows[i] = load_quads(first + i * row_bytes, row_bytes);
  const Words low[2] = {zip<1, 0>(rows[0], rows[1], kAll), zip<1, 0>(rows[2], rows[3], kAll)},
              high[2] = {zip<1, 2>(rows[0], rows[1], kAll), zip<1, 2>(rows[2], rows[3], kAll)};
  const Words columns[4] = {zip<2, 0>(low[0], low[1], kAll), zip<2, 2>(low[0], low[1], kAll),
                            zip<2, 0>(high[0], high[1], kAll), zip<2, 2>(high[0], high[1], kAll)};
#pragma GCC unroll 4
  for (int k = 0; k < 4; ++k) {
    if constexpr (kWiden) {
      use(2 * k, columns[k] << 16);
      use(2 * k + 1, columns[k] & 0xffff0000);
    } else {
      use(k, columns[k]);
    }
  }
}

// The whole quads of b's first kLanes rows. Returns how many words that was.
template <bool kWiden>
DLM_INLINE int64_t pack_quads(const View& b, Word* target) {
  constexpr int64_t kWords = kWiden ? 8 : 4;
  const int64_t quads = b.cols * size_of(b.dtype) / kQuad, row_bytes = b.stride * size_of(b.dtype);
  for (int64_t quad = 0; quad < quads; ++quad, target += kWords * kPanel) {
    for_quad_columns<kWiden>(
        static_cast<const char*>(b.data) + quad * kQuad, row_bytes,
        [target](int k, Words words) { store_lanes(target + k * kPanel, kLanes, words); });
  }
  return quads * kWords;
}

// One row against b's first kPanel rows, while the next ones come from memory. They come as several streams
// of four rows, which draw more bandwidth than one. Each vector takes a run of words at a time, because long
// rows all fall into the same few sets of the cache.
constexpr int kRunWords = 16;
[[gnu::flatten]] void multiply_quads(const Word* a, const View& b, float* c) {
  constexpr int kQuads = kRunWords / 4;
  const int64_t row_bytes = b.stride * size_of(b.dtype);
  const char *run = static_cast<const char*>(b.data), *ahead = run + kPanel * row_bytes;
  Floats sums[kTileVectors] = {};
  for (const char* end = run + b.cols * size_of(b.dtype); run != end;
       run += kQuads * kQuad, ahead += 4 * kQuads * kQuad, a += kRunWords) {
#pragma GCC unroll 16
    for (int i = 0; i < kTileVectors * kQuads; ++i) {
      const int v = i / kQuads, quad = i % kQuads;
#pragma GCC unroll 4
      for (int row = v * kLanes; row < (v + 1) * kLanes; row += 4)
        __builtin_prefetch(ahead + row * row_bytes + 4 * kQuad * quad, 0, 2);
      for_quad_columns<false>(
          run + row_bytes * v * kLanes + quad * kQuad, row_bytes,
          [&](int k, Words words) { sums[v] = add_product<false>(a + 4 * quad + k, words, sums[v]); });
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kTileVectors; ++v) store(c + v * kLanes, sums[v]);
}

// The same for a few rows, which share each transposed quad. The misses are spread evenly over the
// arithmetic.
constexpr int kFewVectors = 2, kFewColumns = kFewVectors * kLanes, kMostFewRows = 6;
template <int kRows>
[[gnu::flatten]] void multiply_few(const Left& left, const View& b, float* c, int64_t c_stride) {
  const int64_t row_bytes = b.stride * size_of(b.dtype), row_step = left.row_step;
  const char *quad = static_cast<const char*>(b.data), *ahead = quad + kFewColumns * row_bytes;
  const Word* a = left.words;
  Floats sums[kRows][kFewVectors] = {};
  for (const char* end = quad + b.cols * size_of(b.dtype); quad != end;
       quad += kQuad, ahead += 4 * kQuad, a += 4) {
    Words columns[4][kFewVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kFewVectors; ++v) {
      for_quad_columns<false>(quad + row_bytes * v * kLanes, row_bytes,
                              [&](int k, Words words) { columns[k][v] = words; });
    }
    asm volatile("" : "+m"(columns));  // on the stack, so that the sums keep their registers
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k) {
#pragma GCC unroll 8
      for (int row = 0; row < kFewColumns; row += 4) {
        if (4 * row / kFewColumns == k) __builtin_prefetch(ahead + row * row_bytes, 0, 2);
      }
#pragma GCC unroll 12
      for (int i = 0; i < kRows * kFewVectors; ++i) {
        Floats& sum = sums[i / kFewVectors][i % kFewVectors];
        sum = add_product<false>(a + i / kFewVectors * row_step + k, columns[k][i % kFewVectors], sum);
      }
    }
  }
#pragma GCC unroll 12
  for (int i = 0; i < kRows * kFewVectors; ++i)
    store(c + i / kFewVectors * c_stride + i % kFewVectors * kLanes, sums[i / kFewVectors][i % kFewVectors]);
}

// For 2 rows, and up.
constexpr std::array kFewKernels{multiply_few<2>, multiply_few<3>, multiply_few<4>, multiply_few<5>,
                                 multiply_few<kMostFewRows>};

}  // namespace

[[gnu::flatten]] void Tiles::pack(const View& source, Word* panels) const {
  const View b = source;  // a local copy, which the stores below cannot alias
  const bool pairs = kHasPairs && pairs_;
  const int64_t depth = words(b.rows), whole = b.cols / kPanel * kPanel;
  for (int64_t k = 0; k < depth; ++k) {
    const Row even(b, pairs ? 2 * k : k), odd(pairs && 2 * k + 1 < b.rows ? b : View{}, 2 * k + 1);
    const auto words_at = [&](int64_t c, int count) {
      const Floats values = even.load(c, count);
      return pairs ? pair_up(values, odd.load_or(0, c, count), b.dtype == DType::kBf16)
                   : bits_as<Words>(values);
    };
    Word* target = panels + k * kPanel;
    for (int64_t first = 0; first < whole; first += kPanel, target += depth * kPanel) {
      Words row[kTileVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) row[v] = words_at(first + v * kLanes, kLanes);
#pragma GCC unroll 4
      for (int v = 0; v < kTileVectors; ++v) store_lanes(target + v * kLanes, kLanes, row[v]);
    }
    for_lanes(b.cols - whole,
              [&](int64_t c, int count) { store_lanes(target + c, kLanes, words_at(whole + c, count)); });
  }
}

[[gnu::flatten]] void Tiles::pack_transposed(const View& source, Word* panels) const {
  const View b = source;
  const bool pairs = kHasPairs && pairs_, half = b.dtype == DType::kBf16;
  const int64_t depth = words(b.cols);
  for (int64_t first = 0; first < b.rows; first += kLanes) {
    Word* target = panels + first / kPanel * depth * kPanel + first % kPanel;
    int64_t k = 0;
    if (first + kLanes <= b.rows && (half || !pairs)) {
      const View rows = b.row_range(first, kLanes);
      k = half && !pairs ? pack_quads<true>(rows, target) : pack_quads<false>(rows, target);
    }
    for (; k < depth; k += kLanes) {  // the edges
      Words block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        block[i] = first + i < b.rows ? load_words(b, first + i, k, pairs) : Words{};
      interleave(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (k + i < depth) store_lanes(target + (k + i) * kPanel, kLanes, block[i]);
      }
    }
  }
}

[[gnu::flatten]] Left Tiles::left(const View& a, Word* spare) const {
  const bool whole_words = pairs_ ? a.dtype == DType::kBf16 && a.cols % 2 == 0 && a.stride % 2 == 0 &&
                                        reinterpret_cast<uintptr_t>(a.data) % sizeof(Word) == 0
                                  : a.dtype == DType::kF32;
  if (whole_words) return {static_cast<const Word*>(a.data), words(a.stride), 1};
  const View source = a;
  const bool pairs = kHasPairs && pairs_;
  const int64_t depth = words(a.cols);
  for (int64_t r = 0; r < source.rows; ++r) {
    const Row row(source, r);
    for_lanes(depth, [&](int64_t k, int count) {
      store_lanes(spare + r * depth + k, count,
                  pairs ? load_pairs(source, r, 2 * k) : bits_as<Words>(row.load(k, count)));
    });
  }
  return {spare, depth, 1};
}

const Word* Tiles::panel(float* tile, int64_t depth, Word* spare) const {
  if (!pairs_) return reinterpret_cast<const Word*>(tile);
  pack(tile_view(tile, depth), spare);
  return spare;
}

[[gnu::flatten]] void Tiles::multiply(Left a, const Word* panels, int64_t rows, int64_t cols, int64_t depth,
                                      float* c, int64_t c_stride, bool add, std::span<Prefetch> ahead) const {
  const auto& kernels = pairs_ ? kTileKernels<kHasPairs> : kTileKernels<false>;
  const int64_t steps = words(depth);
  const auto run_panels = [&](int64_t begin, int64_t end, int vectors) {
    const int64_t tallest = tallest_tile(vectors);
    for (int64_t r = 0, height = 0; r < rows; r += height) {
      // The last two strips share their rows, since a short one waits on its few sums.
      const int64_t left = rows - r;
      height = left <= tallest ? left : std::min(tallest, (left + 1) / 2);
      const Left strip{a.words + r * a.row_step, a.row_step, a.depth_step};
      const auto kernel = kernels[(vectors - 1) * kMostRows + height - 1];
      for (int64_t first = begin; first < end; first += kPanel) {
        for (Prefetch& block : ahead) block.step();
        kernel(strip, panels + first * steps, steps, c + r * c_stride + first, c_stride, add);
      }
    }
  };
  const int64_t padded = round_up(cols, kLanes), whole = padded / kPanel * kPanel;
  if (whole > 0) run_panels(0, whole, kTileVectors);
  if (whole < padded) run_panels(whole, padded, static_cast<int>((padded - whole) / kLanes));
}

int64_t multiply_unpacked(Left a, int64_t rows, const View& b, float* c, int64_t c_stride) {
  const int64_t strips = ceil_div(rows, kMostFewRows);
  if (b.dtype != DType::kF32 || b.cols % kRunWords != 0 || strips > 3) return 0;
  int64_t done = 0;
  if (rows == 1) {
    for (; done + kPanel <= b.rows; done += kPanel)
      multiply_quads(a.words, b.row_range(done, kPanel), c + done);
    return done;
  }
  for (; done + kFewColumns <= b.rows; done += kFewColumns) {
    for (int64_t strip = 0; strip < strips; ++strip) {
      const int64_t first = rows * strip / strips, height = rows * (strip + 1) / strips - first;
      kFewKernels[height - 2]({a.words + first * a.row_step, a.row_step, 1}, b.row_range(done, kFewColumns),
                              c + first * c_stride + done, c_stride);
    }
  }
  return done;
}

}  // namespace dlm::DLM_SIMD
