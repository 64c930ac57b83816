#pragma once

#include "train/step/trainer.h"

// A corpus whose entropy is known, and small models of it.
namespace dlm {

// A Markov chain on four tokens with a uniform start, which stays with probability 0.7. Token 4 is the
// prompt.
class Chain : public Corpus {
 public:
  static constexpr int kVocabulary = 5, kLength = 8;
  static constexpr double kEntropy = 0.99618;  // nats a token

  explicit Chain(uint64_t seed, bool ragged = false)
      : stream_(random_stream(seed, Purpose::kCheck)), ragged_(ragged) {}
  int64_t size() const override { return 1 << 20; }
  RowShape shape(int64_t row) const override {
    return {1, ragged_ ? 1 + stream_.below(kLength, row, 99) : kLength, ragged_};
  }
  Example at(int64_t row) const override {
    Example example{shape(row), {4, stream_.below(4, row)}};
    for (int i = 1; i < example.shape.target; ++i) {
      example.tokens.push_back((example.tokens.back() + std::max(0, stream_.below(10, row, i) - 6)) % 4);
    }
    return example;
  }

 private:
  Stream stream_;
  bool ragged_;
};

inline Recipe small_recipe(const std::vector<std::string>& more = {}) {
  Recipe recipe = Recipe::load("clock-tiny");
  for (const char* assignment :
       {"model.layers=2", "model.width=32", "model.heads=2", "clock.window=4", "clock.latent=4",
        "clock.prior_warmup=1", "data.context=9", "train.warmup=10", "train.steps=30",
        "clock.self_conditioning=0.25", "train.schedule_learning_rate=0.01", "clock.gamma0=-3",
        "clock.gamma1=6", "clock.joint_weight=1", "model.shifted=false", "model.qk_norm=false",
        "train.muon=0", "train.learning_rate=2e-3"}) {
    recipe.set(assignment);
  }
  for (const std::string& assignment : more) recipe.set(assignment);
  return recipe;
}

struct Trained {
  Trained(const Recipe& chosen, const Corpus& corpus, const std::string& level = "cpu", int threads = 1)
      : recipe(chosen),
        device(open_device(level, {threads})),
        trainer(*device, recipe, {Chain::kVocabulary, recipe.data.context}, corpus) {
    for (int step = 0; step < recipe.train.steps; ++step) trainer.step(step);
  }

  std::vector<Sample> samples(int64_t count, int batch, Token end,
                              const std::vector<std::string>& settings = {}) const {
    Recipe changed = recipe;
    for (const std::string& setting : settings) changed.set("sample." + setting);
    std::vector<Sample> all;
    const auto prompt = [](int64_t i) { return std::vector<Token>(1 + i % 3, 4); };
    generate(trainer.model(), changed.sample.resolved(recipe.model, false), {count, prompt, end, 1, batch},
             [&](int64_t, const Sample& sample) { all.push_back(sample); });
    return all;
  }

  Recipe recipe;
  std::unique_ptr<Device> device;
  Trainer trainer;
};

}  // namespace dlm
