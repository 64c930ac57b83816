#pragma once

#include <algorithm>
#include <cmath>

#include "models/smoothie/config.h"

namespace dlm {

// The next state is keep·state + weight·clean + spread·ε.
struct Move {
  double keep = 0, weight = 0, spread = 0;
};

enum class Solver { kRebuild, kDdpm, kDdim };

// A forward process: a Gaussian around a shrinking multiple of a clean value.
class Process {
 public:
  virtual ~Process() = default;

  // The factor on the clean value, and ᾱ_t, to which its square is proportional.
  virtual double signal(double t) const = 0;
  virtual double retained(double t) const = 0;

  // q(x_t | x_0) with noise of size δ, and as training draws it.
  virtual Move marginal(double t, double delta) const {
    return {0, signal(t), spread(delta) * std::sqrt(1 - retained(t))};
  }
  virtual Move corruption(double t) const { return marginal(t, 1); }

  Move start(double delta) const { return {0, 0, spread(delta)}; }
  // From time t to s < t. Rebuilding forgets x_t (Eq. 9). DDPM draws from q(x_s | x_t, x_0) of the process
  // with variance (1 - ᾱ)·δ̃² (Eq. 11), and DDIM keeps that process's ε.
  Move step(Solver solver, double t, double s, double delta) const {
    if (solver == Solver::kRebuild || (t == 1 && starts_short())) return marginal(s, delta);
    const double ratio = retained(t) / retained(s), shrink = (1 - retained(s)) / (1 - retained(t));
    const bool draws = solver == Solver::kDdpm;
    const double keep = draws ? std::sqrt(ratio) * shrink : std::sqrt(shrink);
    return {keep, signal(s) - keep * signal(t), draws ? spread(delta) * std::sqrt(shrink * (1 - ratio)) : 0};
  }

 protected:
  static double clipped(double t) { return std::clamp(t, 0.0005, 0.9995); }
  // The deviation of pure noise.
  virtual double spread(double delta) const { return delta; }
  // Whether training's t = 1 holds a signal that `start` lacks. DDPM and DDIM would carry that gap along.
  virtual bool starts_short() const { return false; }
};

// Smoothie's. The clean value is the scores D_0 of Eq. 2, and D_t = D_0/σ_t² + δ·ε (Eq. 3).
class SmoothieProcess : public Process {
 public:
  SmoothieProcess(SmoothieConfig config, int width) : config_(std::move(config)), width_(width) {}

  // Squared distances grow with the table's width.
  double sigma(double t) const { return nominal_sigma(t) * std::sqrt(width_ / kNominalWidth); }

  double signal(double t) const override { return 1 / std::pow(sigma(t), 2); }
  double retained(double t) const override {
    return std::pow((follows_code() ? config_.sigma_min : 1) / nominal_sigma(t), 4);
  }
  Move marginal(double t, double delta) const override {
    return follows_code() ? Process::marginal(t, delta) : Move{0, signal(t), delta};
  }
  Move corruption(double t) const override { return marginal(t, config_.delta); }

 private:
  static constexpr double kNominalWidth = 768;

  // σ_t of Eq. 10.
  double nominal_sigma(double t) const {
    const double turn = std::atan(std::sqrt(clipped(t) / (1 - clipped(t))) / config_.schedule_scale);
    return config_.sigma_min + (config_.sigma_max - config_.sigma_min) * turn * 2 / M_PI;
  }
  // The authors' code lets the noise fade as t → 0, where the paper keeps it constant.
  bool follows_code() const { return config_.variance == "code"; }

  SmoothieConfig config_;
  double width_;
};

}  // namespace dlm
