#pragma once

#include <span>

#include "engine/cpu/rows.h"

// The register-blocked product that matmul, attention and the head share: C = A·B, with C in fp32.
//
// Operands are made of words. A word is one fp32 value or, where the processor has a bf16 dot product, two
// bf16 values that are neighbours along the depth. B is packed into panels of kPanel columns, so that a step
// along the depth is a few vector loads; A's words are broadcast one by one, and can be read where they lie.
// Each element of C is one chain of sums along the depth, whatever the tiling, so it depends on no other row.
namespace dlm::DLM_SIMD {

using Word = uint32_t;

// The tile of C that stays in registers. A narrower one is taller, to keep as many sums in flight.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
#ifdef DLM_SIMD_NEON
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = kLanes == 8 ? 3 : 2;
#endif
constexpr int kPanel = kTileVectors * kLanes;

#ifdef DLM_SIMD_BF16
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// sums + a·b, for one word of A.
template <bool kPairs>
DLM_INLINE Floats add_product(const Word* a, Words b, Floats sums) {
  std::conditional_t<kPairs, Word, float> value;
  std::memcpy(&value, a, sizeof value);
  if constexpr (!kPairs) return fma(splat(value), bits_as<Floats>(b), sums);
#ifdef DLM_SIMD_BF16
  if constexpr (kPairs)
    return _mm512_dpbf16_ps(sums, bits_as<__m512bh>(Words{} + value), bits_as<__m512bh>(b));
#endif
}

// A's word (row, k) is words[row·row_step + k·depth_step].
struct Left {
  const Word* words;
  int64_t row_step, depth_step;
};

// The transpose of one panel, as an A.
inline Left transposed(const Word* panel) { return {panel, 1, kPanel}; }

// An fp32 tile of scratch, kPanel wide, as a view.
inline View tile_view(float* tile, int64_t rows, int64_t cols = kPanel) { return {tile, rows, cols, kPanel}; }

// Brings a block into the cache in `steps` parts, so that its misses hide behind the arithmetic in between.
class Prefetch {
 public:
  Prefetch() = default;
  Prefetch(const View& block, int64_t steps)
      : row_(static_cast<const char*>(block.data)),
        row_bytes_(round_up(block.cols * size_of(block.dtype), kLine)),
        stride_bytes_(block.stride * size_of(block.dtype)),
        bytes_left_(block.rows * row_bytes_),
        bytes_per_step_(round_up(ceil_div(bytes_left_, steps), kLine)) {
    if (block.cols == block.stride) row_bytes_ = bytes_left_;
  }

  DLM_INLINE void step() {
    for (int64_t wanted = std::min(bytes_left_, bytes_per_step_); wanted > 0;) {
      const int64_t bytes = std::min(wanted, row_bytes_ - done_);
      for (const char *line = row_ + done_, *end = line + bytes; line != end; line += kLine)
        __builtin_prefetch(line, 0, 2);
      wanted -= bytes;
      bytes_left_ -= bytes;
      done_ += bytes;
      if (done_ < row_bytes_) return;
      done_ = 0;
      row_ += stride_bytes_;
    }
  }

 private:
  static constexpr int64_t kLine = 64;
  const char* row_ = nullptr;
  int64_t done_ = 0, row_bytes_ = 0, stride_bytes_ = 0, bytes_left_ = 0, bytes_per_step_ = 0;
};

// Products in one precision. Its packing reads fp32 or bf16, and pads with zeros.
class Tiles {
 public:
  explicit Tiles(DType precision) : pairs_(kHasPairs && precision == DType::kBf16) {}

  int64_t words(int64_t depth) const { return pairs_ ? ceil_div(depth, 2) : depth; }
  int64_t packed_words(int64_t depth, int64_t cols) const { return words(depth) * round_up(cols, kPanel); }

  // B from [depth, cols], or from its transpose.
  void pack(const View& b, Word* panels) const;
  void pack_transposed(const View& b, Word* panels) const;

  // These return the operand itself if it is usable as it lies, and else a copy in `spare`.
  Left left(const View& a, Word* spare) const;                       // [rows, depth]
  const Word* panel(float* tile, int64_t depth, Word* spare) const;  // [depth, kPanel]

  // Writes whole vectors, so C's rows need room for `cols` rounded up to kLanes. Each of `ahead` takes a step
  // before each tile.
  void multiply(Left a, const Word* panels, int64_t rows, int64_t cols, int64_t depth, float* c,
                int64_t c_stride, bool add, std::span<Prefetch> ahead = {}) const;

 private:
  bool pairs_;
};

// The bits of `Tiles::multiply`, for a few rows of A and a transposed fp32 B [cols, depth], which is read
// once and never packed. Returns how many columns it did: it stops before a ragged edge, and does none of
// another type or where packing is faster.
int64_t multiply_unpacked(Left a, int64_t rows, const View& b, float* c, int64_t c_stride);

}  // namespace dlm::DLM_SIMD
