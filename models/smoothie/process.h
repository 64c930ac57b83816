#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "models/smoothie/config.h"

namespace dlm {

// The next state is keep·state + weight·clean + spread·ε.
struct Move {
  double keep = 0, weight = 0, spread = 0;
};

enum class Solver { kRebuild, kDdpm, kDdim };

// The forward processes, each a Gaussian around a shrinking multiple of a clean value. For Smoothie that is
// the distance scores, for Embedding the embedding, and for Simplex ±1 for each token.
class Process {
 public:
  enum Kind { kSmoothie, kEmbedding, kSimplex };

  Process(Kind kind, SmoothieConfig config, int64_t vocabulary, int width)
      : config_(std::move(config)),
        kind_(kind),
        vocabulary_(static_cast<double>(vocabulary)),
        width_(width) {}

  Kind kind() const { return kind_; }

  // σ_t of Eq. 10, for this table's width.
  double sigma(double t) const { return nominal_sigma(t) * std::sqrt(width_ / kNominalWidth); }

  // q(x_t | x_0) as training draws it (Eq. 3).
  Move corruption(double t) const { return marginal(t, kind_ == kSmoothie ? config_.delta : 1); }
  // The same with the noise δ̃. It is the rebuild solver's step (Eq. 9).
  Move marginal(double t, double delta) const {
    const bool constant = kind_ == kSmoothie && config_.variance == "paper";
    return {0, signal(t), delta * unit() * (constant ? 1 : std::sqrt(1 - retained(t)))};
  }
  Move start(double delta) const { return {0, 0, delta * unit()}; }
  // Whether training's t = 1 holds a signal that `start` lacks. DDPM and DDIM would carry that gap along.
  bool starts_short() const { return kind_ == kSimplex && config_.simplex_last < 1; }

  // From time t to s < t. DDPM draws from q(x_s | x_t, x_0) of the process with variance (1 - ᾱ)·δ̃², and
  // DDIM keeps that process's ε.
  Move step(Solver solver, double t, double s, double delta) const {
    if (solver == Solver::kRebuild) return marginal(s, delta);
    const double ratio = retained(t) / retained(s), shrink = (1 - retained(s)) / (1 - retained(t));
    const bool draws = solver == Solver::kDdpm;
    const double keep = draws ? std::sqrt(ratio) * shrink : std::sqrt(shrink);
    return {keep, signal(s) - keep * signal(t), draws ? delta * unit() * std::sqrt(shrink * (1 - ratio)) : 0};
  }

  // Ours. Were the rows independent, h_t less the table's mean would be a·E[w] plus noise of variance b. This
  // is a / (a² + b), which makes it the least-squares estimate of E[w].
  double input_gain(double t) const {
    const double sharpness = signal(t), own = 1 / (1 + (vocabulary_ - 1) * std::exp(-width_ * sharpness));
    const double a = own + (1 - own) * sharpness;
    const double b = (1 - own) * (1 - own) * std::expm1(std::pow(corruption(t).spread, 2)) / vocabulary_;
    return a / (a * a + b);
  }

 private:
  static constexpr double kNominalWidth = 768, kEdge = 0.0005, kCosineOffset = 1e-4;

  static double clipped(double t) { return std::clamp(t, kEdge, 1 - kEdge); }

  double nominal_sigma(double t) const {
    const double turn = std::atan(std::sqrt(clipped(t) / (1 - clipped(t))) / config_.schedule_scale);
    return config_.sigma_min + (config_.sigma_max - config_.sigma_min) * turn * 2 / M_PI;
  }

  // ᾱ_t, to which the signal's square is proportional.
  double retained(double t) const {
    if (kind_ == kSmoothie)
      return std::pow((config_.variance == "code" ? config_.sigma_min : 1) / nominal_sigma(t), 4);
    if (kind_ == kEmbedding)
      return 1 / (1 + std::pow(config_.schedule_scale * std::tan(clipped(t) * M_PI / 2), 2));
    const auto cosine = [](double u) {
      return std::cos((u + kCosineOffset) / (1 + kCosineOffset) * M_PI / 2);
    };
    const double place = config_.simplex_first + clipped(t) * (config_.simplex_last - config_.simplex_first);
    return std::pow(cosine(place) / cosine(0), 2);
  }

  double signal(double t) const {
    return kind_ == kSmoothie ? 1 / std::pow(sigma(t), 2) : unit() * std::sqrt(retained(t));
  }
  double unit() const { return kind_ == kSimplex ? config_.simplex_value : 1; }

  SmoothieConfig config_;
  Kind kind_;
  double vocabulary_, width_;
};

}  // namespace dlm
