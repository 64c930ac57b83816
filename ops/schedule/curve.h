#pragma once

#include <cmath>

#include "engine/view.h"

namespace dlm {

// The learned noise schedule, in double: γ(u) = γ0 + (γ1 - γ0)·g(u), where g is the monotone network
//   f(u) = u + Σ_k exp(w_k)·sigmoid(exp(a_k)·(u - (k + 1/2)/K) + b_k)
// normalised to g(0) = 0 and g(1) = 1. Kernels and samplers share it.
class ScheduleCurve {
 public:
  static constexpr int kUnits = 16;                       // K
  static constexpr int kShapeCount = 3 * kUnits;          // w, then a, then b
  static constexpr int kGradientCount = 2 + kShapeCount;  // γ0, γ1, then the shape
  // Training keeps every parameter within ±this. Once the prior term is nil nothing holds γ1 back, and it
  // would drift until exp overflows.
  static constexpr float kLimit = 16;

  struct Point {
    double gamma, snr_slope;    // γ and SNR' = d exp(-γ) / du
    double g, g_slope, g_bend;  // g, g' and g''
  };

  DLM_HOST_DEVICE ScheduleCurve(const float* ends, const float* shape)
      : start_(ends[0]), range_(double{ends[1]} - ends[0]) {
    for (int k = 0; k < kUnits; ++k) {
      weight_[k] = std::exp(double{shape[k]});
      sharpness_[k] = std::exp(double{shape[kUnits + k]});
      bias_[k] = shape[2 * kUnits + k];
    }
    bottom_ = network(0).value;
    rise_ = network(1).value - bottom_;
  }

  DLM_HOST_DEVICE Point at(double u) const {
    const Derivatives f = network(u);
    const double g = (f.value - bottom_) / rise_, gamma = start_ + range_ * g;
    return {gamma, -range_ * f.slope / rise_ * std::exp(-gamma), g, f.slope / rise_, f.bend / rise_};
  }

  // A sum over rows. The normalisation's share is the same for every row, so `finish` adds it once.
  struct Sums {
    double gradient[kGradientCount] = {};
    double by_bottom = 0, by_top = 0;  // the gradients of f(0) and f(1)
  };

  // One row's part, given the gradients of its γ and SNR'. Given its `loss` too, which is proportional to
  // SNR', the shape descends loss²: see schedule.h.
  DLM_HOST_DEVICE void add_row(double u, double dgamma, double dsnr_slope, const float* loss,
                               Sums& sums) const {
    const Point point = at(u);
    const double by_gamma = dgamma - dsnr_slope * point.snr_slope;
    const double by_gamma_slope = -dsnr_slope * std::exp(-point.gamma);
    const double by_range = by_gamma * point.g + by_gamma_slope * point.g_slope;
    sums.gradient[0] += by_gamma - by_range;
    sums.gradient[1] += by_range;

    double by_g = by_gamma * range_, by_g_slope = by_gamma_slope * range_;
    if (loss != nullptr) {
      by_g_slope = dsnr_slope * point.snr_slope * *loss / point.g_slope;
      by_g = -by_g_slope * point.g_bend / point.g_slope;
    }
    const double by_scale = by_g * point.g + by_g_slope * point.g_slope;
    add_network(u, by_g / rise_, by_g_slope / rise_, sums);
    sums.by_top -= by_scale / rise_;
    sums.by_bottom += (by_scale - by_g) / rise_;
  }

  DLM_HOST_DEVICE void finish(Sums& sums) const {
    add_network(0, sums.by_bottom, 0, sums);
    add_network(1, sums.by_top, 0, sums);
  }

 private:
  DLM_HOST_DEVICE double scaled_offset(int k, double u) const {
    return sharpness_[k] * (u - (k + 0.5) / kUnits);
  }
  DLM_HOST_DEVICE double unit(int k, double u) const {
    return 1 / (1 + std::exp(-scaled_offset(k, u) - bias_[k]));
  }

  struct Derivatives {
    double value, slope, bend;
  };
  DLM_HOST_DEVICE Derivatives network(double u) const {
    Derivatives f{u, 1, 0};
    for (int k = 0; k < kUnits; ++k) {
      const double s = unit(k, u), slope = weight_[k] * sharpness_[k] * s * (1 - s);
      f.value += weight_[k] * s;
      f.slope += slope;
      f.bend += slope * sharpness_[k] * (1 - 2 * s);
    }
    return f;
  }

  // Carries the gradients of f(u) and f'(u) to w, a and b.
  DLM_HOST_DEVICE void add_network(double u, double by_value, double by_slope, Sums& sums) const {
    double* shape = sums.gradient + 2;
    for (int k = 0; k < kUnits; ++k) {
      const double s = unit(k, u), bump = weight_[k] * s * (1 - s);
      const double through_slope = by_slope * sharpness_[k] * bump;
      const double by_argument = by_value * bump + through_slope * (1 - 2 * s);
      shape[k] += by_value * weight_[k] * s + through_slope;
      shape[kUnits + k] += by_argument * scaled_offset(k, u) + through_slope;
      shape[2 * kUnits + k] += by_argument;
    }
  }

  double start_, range_, bottom_, rise_;
  double weight_[kUnits], sharpness_[kUnits], bias_[kUnits];
};

}  // namespace dlm
