#include "models/clock/clock.h"
#include "sample/chooser.h"
#include "sample/commit_rules.h"
#include "sample/method.h"
#include "sample/methods/autoregressive.h"
#include "sample/sampler.h"
#include "sample/speculative.h"
#include "sample/windows.h"

namespace dlm {

namespace {

// Each call is one fused forward pass (Appendix D, Figure 7), which caches the newly committed tokens and
// denoises the window. The rule then commits some of its guesses. A token's Nth call sees it at u = 1/N and
// spends it; under a full clock one more call reads it out at u = 0.
class RuleSampler : public Sampler {
 public:
  RuleSampler(const ClockModel& model, const SamplerSetup& setup, const CommitRule& rule)
      : rule_(rule),
        slides_(model.clock().slides()),
        shifted_(model.network().arrangement().shifted),
        spent_(setup.config.updates + (model.clock().kind() == Clock::kFull ? 1 : 0)),
        most_spent_(slides_ ? ceil_div(model.clock().window(), setup.config.updates) : SIZE_MAX),
        threshold_(setup.config.threshold),
        windows_(model, setup, rule.name != "standard" && threshold_ < 1) {}

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    for (Draft& draft : drafts) windows_.open(draft, segments.emplace_back(draft.take_uncached(shifted_)));
    windows_.denoise(drafts, segments);
    for (Draft& draft : drafts) {
      std::vector<float> top;
      top.reserve(draft.guesses.size());
      for (const Guess& guess : draft.guesses) top.push_back(guess.confidence);
      std::vector<int> ages = windows_.ages(draft);
      // Latents that started together run out together. They wait, to see their left neighbours' tokens.
      for (size_t i = most_spent_; i < ages.size(); ++i) ages[i] = std::min(ages[i], spent_ - 1);
      const size_t count = rule_.count({top, ages, spent_, threshold_});
      if (!slides_ && count < top.size()) continue;  // a block waits until it is whole
      for (size_t i = 0; i < count; ++i) draft.tokens.push_back(draft.guesses[i].token);
      windows_.drop(draft, count);
    }
  }

 private:
  CommitRule rule_;
  bool slides_, shifted_;
  int spent_;
  size_t most_spent_;  // in one call of the standard schedule
  double threshold_;
  Windows windows_;
};

// The record of Clock Diffusion: ClockDLM, B-ClockDLM and RePlaid.

// clang-format off
RecipeKeys keys(ModelConfig& model, SampleConfig& /*sample*/) {
  constexpr double kGamma = ScheduleCurve::kLimit;
  auto& clock = model.own.of<ClockConfig>();
  return with_ours({
      {"clock.kind", &clock.kind, "the clock of ClockDLM, B-ClockDLM or RePlaid", 0, 0, {"sliding", "block", "full"}},
      {"clock.window", &clock.window, "S, the latents that are denoised together; a full clock takes the whole target", 1, 4096},
      {kShapesTensors, "clock.latent", &clock.latent, "the width of a latent", 2, kLargestLatent},
      {kShapesTensors, "clock.level_features", &clock.level_features, "sinusoids of the noise level", 2, 4096},
      {kFirstWeights, "clock.gamma0", &clock.gamma0, "the log noise-to-signal ratio at u = 0, before training", -kGamma, kGamma},
      {kFirstWeights, "clock.gamma1", &clock.gamma1, "the same at u = 1", -kGamma, kGamma},
      {"clock.reconstruction_share", &clock.reconstruction_share,
       "of the examples, which train the read-out at u = 0", 0.001, 0.999},
      {"clock.self_conditioning", &clock.self_conditioning,
       "the share of examples that see a first estimate; 0 turns it off everywhere", 0, 1},
      {"clock.stop_gradient", &clock.stop_gradient, "those examples train neither the table nor the schedule, as in Plaid"},
      {"clock.as_plaid", &clock.as_plaid, "a step's times are spread evenly, and γ0 and γ1 decay by a tenth of their learning rate"},
      {"clock.joint_weight", &clock.joint_weight, "of the next-token loss on the clean tokens", 0, 1e3},
      {kFadesIn, "clock.prior_warmup", &clock.prior_warmup, "steps over which the logit prior fades in", 0, kMost},
  }, {
      {"clock.shared_time", &clock.shared_time,
       "the share of sliding groups that train with one time for all, as early commits leave them", 0, 1},
      {kTunesPretrained, "clock.guess_weight", &clock.guess_weight, "of the latents' cross-entropy at every noise level, which trains early guesses", 0, 1e3},
      {"clock.scatter", &clock.scatter, "for that loss, some examples have finished tokens beside pure noise"},
      {kAsParent, "clock.soft_input", &clock.soft_input, "a latent also enters as the mean input embedding under its own posterior"},
      {"clock.soft_feedback", &clock.soft_feedback, "how far the previous estimate sways that posterior", 0, 100},
  });
}

Scopes scopes(const ModelConfig& model, const SampleConfig& sample, bool /*conditional*/) {
  const auto clock = model.own.of<ClockConfig>();
  const std::string& kind = clock.kind;
  return {
      {{"model.condition"}, model.network.is_dit(), "model.network is " + model.network.network},
      {{"clock.stop_gradient", "clock.soft_feedback"}, clock.self_conditioning > 0, "clock.self_conditioning is 0"},
      {{"clock.soft_feedback"}, clock.soft_input, "clock.soft_input is false"},
      {{"clock.scatter"}, clock.guess_weight > 0, "clock.guess_weight is 0"},
      {{"clock.window"}, kind != "full" || sample.updates == 0, "clock.kind is " + kind},
      {{"clock.shared_time", "sample.stagger"}, kind == "sliding", "clock.kind is " + kind},
  };
}

Scopes sampler_scopes(const ModelConfig& model, const SampleConfig& sample) {
  const std::string &name = sample.sampler, cause = "the sampler is " + name;
  const bool has_latents = name != "ar", commits_early = has_latents && name != "standard";
  const bool reads_mean = sample.estimate == "soft" || model.own.of<ClockConfig>().self_conditioning > 0;
  return with_choice_scopes({
      {{"sample.estimate", "sample.noise_temperature", "sample.greedy_noise", "sample.updates"}, has_latents, cause},
      {{"sample.stagger"}, commits_early, cause},
      {{"sample.lookup"}, name == "ssd", cause},
      {{"sample.threshold"}, commits_early && name != "ssd", cause},
      {{"sample.greedy_noise"}, sample.temperature == 0, "sample.temperature is above 0"},
  }, sample, has_latents && reads_mean);
}
// clang-format on

void check(const ModelConfig& model) {
  const auto clock = model.own.of<ClockConfig>();
  require(clock.level_features % 2 == 0, "clock.level_features must be even");
  require(clock.gamma0 < clock.gamma1, "clock.gamma0 must be below clock.gamma1");
}

int window(const ModelConfig& model) { return model.own.of<ClockConfig>().window; }

std::vector<std::string> sampler_names() {
  std::vector<std::string> names;
  for (const CommitRule& rule : kCommitRules) names.emplace_back(rule.name);
  names.insert(names.end(), {"ssd", "ar"});
  return names;
}

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  const auto& own = dynamic_cast<const ClockModel&>(model);
  for (const CommitRule& rule : kCommitRules) {
    if (rule.name == setup.config.sampler) return std::make_unique<RuleSampler>(own, setup, rule);
  }
  return setup.config.sampler == "ar" ? autoregressive_sampler(own, setup) : speculative_sampler(own, setup);
}

void resolve(SampleConfig& sample, const ModelConfig& model, bool conditional) {
  if ((sample.sampler == "ar" || sample.sampler == "ssd") && model.own.of<ClockConfig>().joint_weight == 0) {
    throw InputError(concat("the sampler ", sample.sampler,
                            " needs a jointly trained model, and this one has clock.joint_weight = 0"));
  }
  resolve_choice(sample, conditional);
  if (sample.updates == 0) sample.updates = window(model);
}

bool fills_gaps(const ModelConfig& model, const SampleConfig& sample) {
  return model.own.of<ClockConfig>().kind == "full" && sample.sampler != "ar" && sample.sampler != "ssd";
}

Figures figures(const Model& model, const ModelConfig& /*config*/) {
  const auto& own = dynamic_cast<const ClockModel&>(model);
  const Clock& clock = own.clock();
  const bool is_causal = own.predicts_next_token() || own.network().arrangement().shifted;
  const TrainingRows rows = is_causal ? TrainingRows::kBothAndNextToken : TrainingRows::kBoth;
  Figures drawn = figures_under(clock, rows, model.text(), "clock, " + own.config().kind);
  if (clock.kind() != Clock::kFull) drawn.title += concat(", S = ", clock.window());
  if (clock.slides()) drawn.mask.remark = "Training also shifts the groups at random.";
  drawn.schedule = {"Clock's γ(u), the log of noise over signal", "u", "γ",
                    [&own](double u) { return own.curve().at(u).gamma; }, true};
  return drawn;
}

void from_next_token(ModelConfig& model) {
  model.network.condition = 0;
  model.network.shifted = model.own.of<ClockConfig>().soft_input = true;
}

void when_pretrained(ModelConfig& wanted, const ModelConfig& written) {
  wanted.own.of<ClockConfig>().guess_weight = std::max(1.0, written.own.of<ClockConfig>().guess_weight);
}

const char* faithful_sampler(const ModelConfig& model) {
  return model.own.of<ClockConfig>().joint_weight > 0 ? "ssd" : "auto";
}

const bool registered = add_method({
    .name = "clock",
    .keys = keys,
    .reads = decoder_keys_and({"model.condition", "model.shifted", "train.table_learning_rate",
                               "train.schedule_learning_rate", "sample.updates", "sample.estimate",
                               "sample.noise_temperature", "sample.threshold", "sample.greedy_noise",
                               "sample.stagger", "sample.lookup"}),
    .scopes = scopes,
    .check = check,
    .model = construct<ClockModel>,
    .overhang = window,
    .sampling = {.names = sampler_names(),
                 .make = sampler,
                 .resolve = resolve,
                 .scopes = sampler_scopes,
                 .sweep = "--sampler confidence --sweep eta=0.5,0.9,1",
                 .fills_gaps = fills_gaps},
    .figures = figures,
    .start = {.from_next_token = from_next_token,
              .when_pretrained = when_pretrained,
              .faithful_sampler = faithful_sampler},
});

}  // namespace
}  // namespace dlm
