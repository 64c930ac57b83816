#pragma once

#include "ops/head/head.h"
#include "sample/sampler.h"

namespace dlm {

// Where a row's token will stand: after `known`, which starts with the prompt, or further on.
struct Site {
  std::span<const Token> known;
  int prompt, position;
};

struct Chosen {
  std::vector<Token> tokens;
  std::vector<float> confidences, estimates;
};

// Picks tokens as the [sample] table says. A position's draw has the same noise in every call and sampler.
class Chooser {
 public:
  explicit Chooser(const SamplerSetup& setup)
      : config_(setup.config), end_(setup.end), draws_(random_stream(setup.seed, Purpose::kTokenDraw)) {}

  // A site and a row of `ids` for each row of the logits.
  Chosen operator()(const Logits& logits, const Tensor& ids, std::span<const Site> sites) const;

 private:
  Choice filtered(const Logits& logits, const Draw& draw, std::span<const Site> sites) const;

  SampleConfig config_;
  Token end_;
  Stream draws_;
};

}  // namespace dlm
