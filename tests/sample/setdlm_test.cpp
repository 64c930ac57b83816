#include "models/baselines/setdlm.h"

#include <array>
#include <cmath>

#include "eval/likelihood.h"
#include "tests/catch.h"
#include "tests/chain.h"

namespace dlm {
namespace {

constexpr int kTokens = 4;

// The Markov chain's exact posterior, given the keys that the mask lets a row see.
class SetOracle : public SetModel {
 public:
  using SetModel::SetModel;

  Logits unmask(const Batch& batch, const Pass&) const override {
    const std::vector<int32_t> table = read<int32_t>(batch.mask.sequences),
                               tokens = read<int32_t>(batch.tokens.index),
                               positions = read<int32_t>(batch.positions);
    std::vector<float> logits, identity(size_t{kTokens} * kTokens);
    for (size_t first = 0; first < table.size(); first += kSequenceColumns) {
      const Sequence sequence = *reinterpret_cast<const Sequence*>(&table[first]);
      const int cached = sequence.keys - sequence.queries;
      keys_.resize(std::max<size_t>(keys_.size(), sequence.first_key + sequence.keys));
      const std::span own = std::span(keys_).subspan(sequence.first_key);
      for (int query = 0; query < sequence.queries; ++query) {
        const int row = sequence.first_query + query;
        own[cached + query] = {positions[row], tokens[row]};
        if (tokens[row] != kNoToken) continue;
        const Visible visible = visible_keys(batch.mask.view.rule, sequence, query);
        expect(visible.end - visible.begin == 1, "a mask sees another");
        for (Token v = 0; v < kTokens; ++v)
          logits.push_back(log_weight(own.subspan(1, visible.prefix - 1), {positions[row], v}));
      }
    }
    for (size_t v = 0; v < kTokens; ++v) identity[v * kTokens + v] = 1;
    return {upload(device_, logits, kTokens), upload(device_, identity, kTokens)};
  }

 private:
  struct Key {
    int position;
    Token token;
  };

  // Only the nearest known token on each side matters. Over d steps the chain keeps 0.6^d of its memory.
  static float log_weight(std::span<const Key> known, Key guess) {
    std::array<Key, 2> nearest{{{-1000, 0}, {1000, 0}}};
    for (const Key& key : known) {
      Key& side = nearest[key.position > guess.position ? 1 : 0];
      if (std::abs(key.position - guess.position) < std::abs(side.position - guess.position)) side = key;
    }
    double sum = 0;
    for (const Key& key : nearest)
      sum += std::log(0.25 + std::pow(0.6, std::abs(key.position - guess.position)) *
                                 (key.token == guess.token ? 0.75 : -0.25));
    return static_cast<float>(sum);
  }

  mutable std::vector<Key> keys_;  // its KV cache
};

struct Exact {
  explicit Exact(int window)
      : recipe(small_recipe({"model.method=setdlm", concat("setdlm.window=", window)})),
        model(*device, recipe.model, {kTokens, 1 + Chain::kLength}) {
    model.parameters().allocate(*device, DType::kF32, false);
  }

  // How often a sampled token repeats the one before it, and the calls that a text takes.
  std::pair<double, double> stays_and_calls(const std::vector<std::string>& settings) {
    constexpr int kCount = 4000;
    for (const std::string& setting : settings) recipe.set("sample." + setting);
    double repeats = 0, calls = 0;
    generate(model, recipe.sample.resolved(recipe.model, false),
             {kCount, [](int64_t) { return std::vector<Token>{0}; }, kNoToken, 1, 500},
             [&](int64_t, const Sample& sample) {
               calls += sample.calls;
               for (int i = 1; i < Chain::kLength; ++i)
                 repeats += sample.tokens.at(i) == sample.tokens[i - 1] ? 1 : 0;
             });
    return {repeats / (kCount * (Chain::kLength - 1)), calls / kCount};
  }

  std::unique_ptr<Device> device = open_device("cpu", {1});
  Recipe recipe;
  SetOracle model;
};

}  // namespace

TEST_CASE(
    "with the exact posterior, SetDLM's bound is the chain's entropy, and its samples follow the chain") {
  Exact exact(GENERATE(2, 4, 9));
  const Perplexity result = measure_perplexity(exact.model, Chain(3), 8000, 1000, 0);
  CHECK(result.per_token.total() == Approx(Chain::kEntropy).margin(4 * result.standard_error));
  const auto [stays, calls] = exact.stays_and_calls({"sampler=ancestral"});
  CHECK(stays == Approx(0.7).margin(0.012));
  CHECK(calls == Chain::kLength);
}

TEST_CASE("SetDLM's confidence sampler reveals from one mask to half a window") {
  CHECK(Exact(8).stays_and_calls({"sampler=confidence", "threshold=1"}).second == Chain::kLength);
  CHECK(Exact(8).stays_and_calls({"sampler=confidence", "threshold=0.1"}).second == Chain::kLength / 4.0);
}

TEST_CASE("SetDLM's orders follow its schedule") {
  // Token l is still masked at turn l + W·s with probability 1 - s^k.
  const Exact exact(6);
  CHECK(exact.model.exponent() == Approx(14.0 / 22));
  double late = 0;
  for (int example = 0; example < 20000; ++example)
    late += exact.model.turn(random_stream(0, Purpose::kMasking), example, 3) > 3 + 6 * 0.25 ? 1 : 0;
  CHECK(late / 20000 == Approx(1 - std::pow(0.25, 14.0 / 22)).margin(0.012));
}

}  // namespace dlm
