#pragma once

// A logit, as both of the head's passes make it. They add its other terms in fp32 as they read
// hidden·weightᵀ, so it never reaches memory. Beside a prior of 10⁶, a logit's last bit is worth 6% of its
// probability. So both build it by the same operations, which leave the compiler nothing to fuse or reorder.

#include <algorithm>
#include <numbers>

#include "engine/cuda/kernel.cuh"
#include "ops/head/head.h"

namespace dlm::head {

// A row of the table or the query, padded with zeros to kLatent: 16, 32, or 0 when there is no prior.
template <int kLatent>
struct alignas(16) Latent {
  float at[std::max(kLatent, 1)];

  __device__ static Latent load(const View& view, int64_t row) {
    Latent latent{};
#pragma unroll
    for (int d = 0; d < kLatent; d += 8) {
      const Float8 piece = load8(view, row, d);
#pragma unroll
      for (int i = 0; i < 8; ++i) latent.at[d + i] = piece[i];
    }
    return latent;
  }

  __device__ void store(const View& view, int64_t row) const {
#pragma unroll
    for (int d = 0; d < kLatent; d += 8) {
      Float8 piece;
#pragma unroll
      for (int i = 0; i < 8; ++i) piece[i] = at[d + i];
      store8(view, row, d, piece);
    }
  }

  __device__ float dot(const Latent& other, float sum = 0) const {
#pragma unroll
    for (int d = 0; d < kLatent; ++d) sum = fmaf(at[d], other.at[d], sum);
    return sum;
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int d = 0; d < kLatent; ++d) at[d] *= factor;
  }

  __device__ void add(float factor, const Latent& other) {
#pragma unroll
    for (int d = 0; d < kLatent; ++d) at[d] = fmaf(factor, other.at[d], at[d]);
  }
};

constexpr float kLog2E = std::numbers::log2e_v<float>;

// exp(logit - largest). The difference comes first, because that of two close numbers is exact.
__device__ __forceinline__ float relative_weight(float logit, float largest) {
  return fast_exp2((logit - largest) * kLog2E);
}

struct Logit {
  float value, cap_slope;
};

// What a token adds to every row's logit, prepared so that a row spends few instructions on it. The prior's
// sum starts from `start`. That is -∞ for a token that does not exist, which then needs no test.
struct TokenTerms {
  float bias, start;
};

// cap·tanh(h / cap) = cap - 2·cap·r, with r = 1 / (exp(2h / cap) + 1). The hardware's own tanh has 11 good
// bits, which the cap would magnify.
template <bool kCapped>
class Cap {
 public:
  __device__ explicit Cap(float cap) : cap_(cap), exponent_(kCapped ? 2 * kLog2E / cap : 1) {}

  __device__ TokenTerms prepare(const In& bias, int token, bool exists) const {
    return {exists && bias ? bias.row<float>(0)[token] * exponent_ : 0, exists ? cap_ : -INFINITY};
  }

  __device__ Logit logit(float product, TokenTerms token, float prior) const {
    const float h = fmaf(product, exponent_, token.bias);
    if (!kCapped) return {h + prior, 1};
    const float r = fast_reciprocal(fast_exp2(h) + 1), tanh = fmaf(-2, r, 1);
    return {fmaf(-2 * cap_, r, prior), fmaf(-tanh, tanh, 1)};
  }

 private:
  float cap_, exponent_;
};

// Calls use(std::integral_constant<int, kLatent>, std::bool_constant<kCapped>) for these terms.
template <class Use>
void with_variant(const LogitTerms<In>& terms, const Use& use) {
  const auto with_latent = [&](auto latent) {
    terms.cap != 0 ? use(latent, std::true_type()) : use(latent, std::false_type());
  };
  if (!terms.table) return with_latent(std::integral_constant<int, 0>());
  if (terms.table.cols <= 16) return with_latent(std::integral_constant<int, 16>());
  with_latent(std::integral_constant<int, kLargestLatent>());
}

}  // namespace dlm::head
