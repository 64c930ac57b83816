#pragma once

#include <cmath>

#include "engine/tensor.h"

namespace dlm {

// Two of the bound's three terms, for each of N tokens. The third is the head's cross-entropy.
struct BoundTerms {
  Tensor diffusion;  // -SNR'·|e - estimate|² / 2
  Tensor prior;  // KL(N(α·e, σ²I) ‖ N(0, I)) at γ1 = ends[1]: (α² + D·(σ² - 1 - log σ²)) / 2, as |e| = 1
};

// Everything is fp32: e and estimate [N, D], snr_slope [N, 1], ends [1, 2].
//   backward  de += -SNR'·(e - estimate)·ddiffusion,  destimate -= the same
//             dsnr_slope += -|e - estimate|² / 2·ddiffusion,  dγ1 += -α²·(σ² + D·α²) / 2·Σ dprior
BoundTerms bound_terms(const Tensor& e, const Tensor& estimate, const Tensor& snr_slope, const Tensor& ends);

// mean((target - estimate)²) of each row: the diffusion term at SNR' = -2/D.
Tensor mean_squared_error(const Tensor& target, const Tensor& estimate);

struct BoundForward {
  static constexpr const char* kName = "bound_terms";
  In e, estimate, snr_slope, ends;
  Out diffusion, prior;
};

struct BoundBackward {
  static constexpr const char* kName = "bound_terms_backward";
  In ddiffusion, dprior, e, estimate, snr_slope, ends;
  Accum de, destimate, dsnr_slope, dends;
};

// The prior term and its slope in γ1. Its two parts nearly cancel, hence double and log1p.
struct PriorTerm {
  double value, slope;

  DLM_HOST_DEVICE PriorTerm(double gamma, int64_t dimensions) {
    const double alpha2 = 1 / (1 + std::exp(gamma)), d = static_cast<double>(dimensions);
    value = (alpha2 + d * (std::log1p(std::exp(-gamma)) - alpha2)) / 2;
    slope = -alpha2 * (1 - alpha2 + d * alpha2) / 2;
  }
};

}  // namespace dlm
