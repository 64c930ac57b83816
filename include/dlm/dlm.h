#pragma once

// The one header of libdlm. Later releases keep what docs/library.md lists. Any other name that these
// includes bring in is a detail, and may change.

#if __cplusplus < 202002L
#error "dlm needs C++20: compile with -std=c++20"
#endif

#include <cmath>

#include "engine/cpu/cpu.h"
#include "engine/kernel_table.h"
#include "engine/memory/parameters.h"
#include "engine/tape.h"
#include "ops/adamw/adamw.h"
#include "ops/copy/copy.h"
#include "ops/embedding/embedding.h"
#include "ops/loss/loss.h"
#include "ops/matmul/matmul.h"
#include "ops/norm/norm.h"

namespace dlm {

struct AdamWOptions {
  float beta1 = 0.9f, beta2 = 0.999f, eps = 1e-8f;
  float weight_decay = 0;  // on Group::kMatrices
  float clip = 0;          // the largest norm of the whole gradient; 0 for none
};

// The optimiser of a program that has its own loop and schedule. The parameters must outlive it.
class AdamW {
 public:
  explicit AdamW(const Parameters& parameters, const AdamWOptions& options = {})
      : parameters_(parameters), options_(options) {
    const Tensor& gradients = parameters.gradients();
    expect(static_cast<bool>(gradients), "AdamW: allocate the parameters first, with gradients");
    for (Tensor* buffer : {&first_, &second_, &average_})
      *buffer = zeros(gradients.device(), 1, gradients.cols());
  }

  // Applies the gradients, and zeroes them for the next step.
  void step(float learning_rate) {
    const Tensor& gradients = parameters_.gradients();
    const Tensor norm(gradients.device(), 1, 1);
    squared_norm(gradients, norm);
    ++steps_;
    const auto update = [&](int64_t start, int64_t count, float decay, const Tensor& rounded) {
      if (count == 0) return;
      const auto of = [=](const Tensor& flat) { return flat.col_range(start, count); };
      adamw_step({of(parameters_.values()), of(first_), of(second_), of(average_), rounded}, of(gradients),
                 norm,
                 {learning_rate, options_.beta1, options_.beta2, options_.eps, decay,
                  correction(options_.beta1), correction(options_.beta2), options_.clip, 0, INFINITY});
    };
    const int64_t matrices = parameters_.span(Group::kMatrices).count;  // they come first
    update(0, matrices, options_.weight_decay, parameters_.rounded());
    update(matrices, gradients.cols() - matrices, 0, {});
    fill_zero(gradients);
  }

 private:
  float correction(double beta) const { return static_cast<float>(1 / (1 - std::pow(beta, steps_))); }

  const Parameters& parameters_;
  AdamWOptions options_;
  Tensor first_, second_, average_;  // the kernel needs an average, which nothing here reads
  int64_t steps_ = 0;
};

}  // namespace dlm
