#pragma once

// The prior's products on tensor cores, as accurate as fp32. An fp32 number is exactly the sum of three bf16
// parts, and of the nine products of two numbers' parts, the three smallest are below its rounding.
//
// A warp works on 16 rows by 32 tokens. With g = lane / 4 and t = lane % 4, a lane has rows g and g + 8 of
// tokens 8t to 8t + 7, which are one 128-bit access to each row of the products.

#include <bit>

#include "ops/head/cuda_logits.cuh"

namespace dlm::head {

constexpr int kSplitLatent = 16, kSlab = 16, kWarpTokens = 32, kQuad = 4;

// Whether a chunk suits these kernels. Both passes must agree, or their logits would differ in the last bit.
inline bool suits_tensor_cores(const Cuda& gpu, const LogitTerms<In>& terms, int64_t tokens) {
  return gpu.has_fast_bf16() && terms.hidden.dtype == DType::kBf16 && tokens % 8 == 0 &&
         terms.table.cols <= kSplitLatent;
}

// A row of the table, the query or destimate. With its spare piece it is an odd number of 16-byte pieces, so
// the eight rows of an ldmatrix lie in different banks.
struct alignas(16) SplitRow {
  uint4 parts[3][2];  // the largest first
  float4 spare;

  __device__ __forceinline__ void fill(const View& view, int64_t row, bool exists) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Float8 rest = exists ? load8(view, row, 8 * half) : Float8{};
#pragma unroll
      for (int part = 0; part < 3; ++part) {
        Float8 top;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          top[i] = high_bf16(__float_as_uint(rest[i]));
          rest[i] -= top[i];
        }
        parts[part][half] = narrow8(top);
      }
    }
  }
};

// From shared memory, once the warp has written it.
template <class Whole>
__device__ __forceinline__ void copy_by_warp(float* target, const Whole& source) {
  for (size_t i = lane_index(); i < sizeof(Whole) / sizeof(uint4); i += kWarp)
    reinterpret_cast<uint4*>(target)[i] = reinterpret_cast<const uint4*>(&source)[i];
}

// The name of a site, for a chunk of about this size.
inline std::string site_of(const char* kernel, const LogitTerms<In>& terms) {
  return concat("head.", kernel, ".", std::bit_ceil<uint64_t>(terms.hidden.rows), "x", terms.weight.rows,
                terms.table ? ".prior" : "");
}

// Where a token's row goes, so that the columns which mma gives a lane are eight neighbouring tokens.
__device__ __forceinline__ int place_of_token(int token) {
  return token / kWarpTokens * kWarpTokens + token % 8 / 2 * 8 + token / 8 % kQuad * 2 + token % 2;
}

// A [16, 16] operand of mma, for each of its first kParts parts. A right operand is two of [16, 8].
template <int kParts = 3>
struct Operand {
  uint32_t of[kParts][4];

  // Sixteen rows, whose latent axis is the one that the product sums over, or the other.
  template <bool kIsLeft, bool kSumsLatent>
  __device__ __forceinline__ static Operand load(const SplitRow* rows) {
    const int lane = lane_index();
    const int row = kIsLeft == kSumsLatent ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int half = kIsLeft == kSumsLatent ? lane / 16 : lane / 8 % 2;
    Operand operand;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (kSumsLatent) ldmatrix_x4(operand.of[part], &rows[row].parts[part][half]);
      if (!kSumsLatent) ldmatrix_x4_trans(operand.of[part], &rows[row].parts[part][half]);
    }
    return operand;
  }
};

// A lane's part of an fp32 [16, 16] result: for row g + 8r, four columns.
struct Square {
  float mma[2][4] = {};
  __device__ float& operator()(int r, int c) { return mma[c / 2][2 * r + c % 2]; }

  // Adds left·right, from the smallest terms up.
  template <int kLeft, int kRight>
  __device__ __forceinline__ void add_product(const Operand<kLeft>& left, const Operand<kRight>& right) {
#pragma unroll
    for (int order = 2; order >= 0; --order) {
#pragma unroll
      for (int a = 0; a < kLeft; ++a) {
        const int b = order - a;
        if (b < 0 || b >= kRight) continue;
        mma_bf16(mma[0], left.of[a], right.of[b][0], right.of[b][1]);
        mma_bf16(mma[1], left.of[a], right.of[b][2], right.of[b][3]);
      }
    }
  }

  // As the left operand of another product, to 8 bits for each part.
  template <int kParts>
  __device__ __forceinline__ Operand<kParts> rounded() const {
    Operand<kParts> operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float low = mma[i / 2][i % 2 * 2], high = mma[i / 2][i % 2 * 2 + 1];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        operand.of[part][i] = pack_bf16(low, high);
        low -= low_bf16(operand.of[part][i]);
        high -= high_bf16(operand.of[part][i]);
      }
    }
    return operand;
  }

  __device__ __forceinline__ static Square filled(float value) {
    return {{{value, value, value, value}, {value, value, value, value}}};
  }
};

}  // namespace dlm::head
