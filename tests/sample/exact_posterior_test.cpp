// The bounds and the samplers, with the exact posterior of a Markov chain in the network's place.
#include <array>

#include "eval/likelihood.h"
#include "models/baselines/masked.h"
#include "models/clock/clock.h"
#include "ops/latent/latent.h"
#include "tests/catch.h"
#include "tests/chain.h"

namespace dlm {
namespace {

constexpr int kTokens = 4, kContext = 1 + Chain::kLength;
using Belief = std::array<double, kTokens>;
const std::vector<float> kIdentity{1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1};

// One step along the chain, which is symmetric, from a belief and the evidence at its position.
Belief step_from(const Belief& belief, const Belief& evidence) {
  double total = 0;
  for (int v = 0; v < kTokens; ++v) total += belief[v] * evidence[v];
  Belief next;
  for (int v = 0; v < kTokens; ++v) next[v] = 0.1 + 0.6 * belief[v] * evidence[v] / total;
  return next;
}

Belief knowing(Token token) {
  Belief belief{};
  belief[token] = 1;
  return belief;
}

// Sees what the mask allows and no more. A latent's logits leave out its own evidence, which the prior adds.
class Oracle {
 public:
  // `prior` holds each latent's log-likelihoods, or nothing for masks.
  Logits logits(Device& device, const Batch& batch, const std::vector<float>& prior) {
    const Belief flat{1, 1, 1, 1};
    const std::vector<int32_t> table = read<int32_t>(batch.mask.sequences),
                               tokens = read<int32_t>(batch.tokens.index),
                               latents = read<int32_t>(batch.latents.index);
    const auto evidence = [&](int row) {
      Belief belief = tokens[row] == kNoToken ? flat : knowing(tokens[row]);
      for (int v = 0; !prior.empty() && v < kTokens; ++v)
        belief[v] = std::exp(double{prior[latents[row] * kTokens + v]});
      return belief;
    };
    std::vector<float> h(batch.latent_ids.rows() * kTokens);
    for (size_t first = 0; first < table.size(); first += kSequenceColumns) {
      const Sequence sequence = *reinterpret_cast<const Sequence*>(&table[first]);
      const int cached = sequence.keys - sequence.queries, row_of_key = sequence.first_query - cached;
      keys_.resize(std::max<size_t>(keys_.size(), sequence.first_key + sequence.keys));
      for (int key = cached; key < sequence.clean; ++key)
        keys_[sequence.first_key + key] = tokens[row_of_key + key];
      for (int key = sequence.clean; key < sequence.keys;) {
        const auto [prefix, begin, end] = visible_keys(batch.mask.view.rule, sequence, key - cached);
        Belief from_left[kContext], from_right = flat;
        from_left[0] = prefix > 1 ? step_from(flat, knowing(keys_[sequence.first_key + prefix - 1])) : flat;
        for (int j = 1; j < end - begin; ++j)
          from_left[j] = step_from(from_left[j - 1], evidence(row_of_key + begin + j - 1));
        for (int j = end - begin - 1; j >= 0; --j) {
          const int row = row_of_key + begin + j;
          for (int v = 0; latents[row] >= 0 && v < kTokens; ++v)
            h[latents[row] * kTokens + v] = static_cast<float>(std::log(from_left[j][v] * from_right[v]));
          from_right = step_from(from_right, evidence(row));
        }
        key = end;
      }
    }
    return {upload(device, h, kTokens), upload(device, kIdentity, kTokens)};
  }

 private:
  std::vector<Token> keys_;  // its KV cache
};

class ClockOracle : public ClockModel {
 public:
  using ClockModel::ClockModel;
  Output denoise(const Batch& batch, const Latents& latents, const Tensor& table, const Pass&,
                 float) const override {
    const Tensor query = latent_inputs(latents.z, latents.gamma, 2, 1, DType::kF32).query;
    Logits logits = oracle_.logits(device_, batch, read<float>(query));
    logits.query = query;
    logits.table = table;
    return {{}, logits};
  }

 private:
  mutable Oracle oracle_;
};

class MaskedOracle : public MaskedModel {
 public:
  using MaskedModel::MaskedModel;
  Logits unmask(const Batch& batch, const Pass&) const override { return oracle_.logits(device_, batch, {}); }

 private:
  mutable Oracle oracle_;
};

// `kind` is a clock or a masked method. S = 4, E is the identity, and γ is linear up to 6.
struct Exact {
  explicit Exact(const std::string& kind, int gamma0 = -3)
      : recipe(small_recipe({kind.ends_with("lm") ? "model.method=" + kind : "clock.kind=" + kind,
                             concat("clock.gamma0=", gamma0), "clock.self_conditioning=0",
                             "clock.joint_weight=0", "masked.block=4", "sample.noise_temperature=1"})) {
    const TextShape text{kTokens, kContext};
    if (kind.ends_with("lm")) {
      model = std::make_unique<MaskedOracle>(*device, recipe.model, text,
                                             kind == "mdlm" ? Clock::kFull : Clock::kBlock);
    } else {
      model = std::make_unique<ClockOracle>(*device, recipe.model, text);
    }
    Parameters& parameters = model->parameters();
    parameters.allocate(*device, DType::kF32, false);
    parameters.initialise(0);
    for (const Parameters::Entry& entry : parameters.entries()) {
      if (entry.name == "table") parameters.set(entry, kIdentity);
      if (entry.name == "schedule.shape")
        parameters.set(entry, std::vector<float>(ScheduleCurve::kShapeCount, -30));
    }
  }

  // How often a sampled token repeats the one before it.
  double stays(int64_t count, const std::vector<std::string>& settings) {
    for (const std::string& setting : settings) recipe.set("sample." + setting);
    int64_t repeats = 0;
    generate(*model, recipe.sample.resolved(recipe.model, false),
             {count, [](int64_t) { return std::vector<Token>{0}; }, kNoToken, 1, 500},
             [&](int64_t, const Sample& sample) {
               for (int i = 1; i < Chain::kLength; ++i)
                 repeats += sample.tokens[i] == sample.tokens[i - 1] ? 1 : 0;
             });
    return static_cast<double>(repeats) / (count * (Chain::kLength - 1));
  }

  Recipe recipe;
  std::unique_ptr<Device> device = open_device("cpu", {1});
  std::unique_ptr<Model> model;
};

// The figures come from an independent NumPy trial, with standard errors under 0.001. At γ0 = 0 the full and
// block clocks rightly pay for reading tokens out independently, and a forgotten factor S would show.
void check_bounds(int64_t rows) {
  struct Law {
    const char* kind;
    int gamma0;
    double nats;
  };
  for (const Law& law : {Law{"full", -3, 0.9969}, Law{"block", -3, 0.9963}, Law{"sliding", -3, 0.9969},
                         Law{"full", 0, 1.1710}, Law{"block", 0, 1.1429}, Law{"sliding", 0, 0.9964},
                         Law{"bd3lm", 0, Chain::kEntropy}, Law{"mdlm", 0, Chain::kEntropy}}) {
    const Perplexity result = measure_perplexity(*Exact(law.kind, law.gamma0).model, Chain(3), rows, 1000, 0);
    const double nats = result.per_token.total(), slack = 4 * result.standard_error;
    CAPTURE(law.kind, law.gamma0, nats, result.standard_error);
    CHECK(nats >= Chain::kEntropy - slack);
    CHECK(nats == Approx(law.nats).margin(slack + 0.002));
    if (law.nats < 1) CHECK(nats <= Chain::kEntropy + result.per_token.prior + slack);
    if (law.gamma0 < 0) CHECK(result.per_token.prior == Approx(0.0012424).margin(1e-6));
  }
}

}  // namespace

TEST_CASE("with the exact posterior, each bound is the chain's entropy") { check_bounds(15000); }

TEST_CASE("with the exact posterior, samples follow the chain as the steps grow") {
  CHECK(Exact("sliding").stays(4000, {"updates=4"}) == Approx(0.637).margin(0.012));
  CHECK(Exact("sliding").stays(3000, {"updates=16"}) == Approx(0.717).margin(0.014));
  for (const char* kind : {"block", "full"})
    CHECK(Exact(kind).stays(800, {"updates=48"}) == Approx(0.7).margin(0.025));
  for (const char* kind : {"bd3lm", "mdlm"}) {
    CHECK(Exact(kind).stays(4000, {"sampler=first-hitting"}) == Approx(0.7).margin(0.012));
    CHECK(Exact(kind).stays(4000, {"sampler=ancestral", "updates=500"}) == Approx(0.7).margin(0.012));
  }
  // One step reveals the eight tokens independently.
  CHECK(Exact("mdlm").stays(4000, {"sampler=ancestral", "updates=1"}) == Approx(0.25).margin(0.012));
}

// These take minutes: build/unit_tests '[thorough]'
TEST_CASE("the bounds' law, on 300,000 sequences", "[.thorough]") { check_bounds(300000); }

TEST_CASE("the samplers' law, on 40,000 sequences at N = 256", "[.thorough]") {
  for (const char* kind : {"sliding", "block", "full"})
    CHECK(Exact(kind).stays(40000, {"updates=256"}) == Approx(0.7).margin(0.006));
}

}  // namespace dlm
