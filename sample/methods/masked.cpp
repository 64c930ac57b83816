#include "models/baselines/masked.h"
#include "sample/chooser.h"
#include "sample/method.h"
#include "sample/sampler.h"

namespace dlm {

// Unmasks block after block. Each call predicts the block's masked tokens, and caches the block before if
// that has just been finished. What it reveals depends on the sampler:
//   ancestral      the masks that do not survive the next of N steps. Steps in which all survive take no call
//   first-hitting  one mask, chosen uniformly: the limit of a large N
//   confidence     the most probable, and all whose top probability has reached η
std::unique_ptr<Sampler> masked_sampler(const MaskedModel& model, const SamplerSetup& setup);

namespace {

class MaskedSampler : public Sampler {
 public:
  MaskedSampler(const MaskedModel& model, const SamplerSetup& setup)
      : model_(model),
        setup_(setup),
        times_(random_stream(setup.seed, Purpose::kMasking)),
        calls_(model.device()),
        cache_{setup.slots},
        blocks_(setup.slots) {}

  void advance(std::vector<Draft>& drafts) override {
    const Clock& clock = model_.clock();
    std::vector<Segment> segments;
    std::vector<Site> sites;
    for (Draft& draft : drafts) {
      std::vector<Token>& block = blocks_[draft.slot];
      if (const int committed = draft.length() - draft.prompt; draft.cached < draft.length()) {
        draft.limit = std::min(draft.limit, clock.room(draft.prompt));
        block.assign(clock.reach(draft.prompt, committed) - committed, kNoToken);
        draft.guesses.assign(block.size(), {});
      }
      Segment& segment = segments.emplace_back(draft.take_uncached(model_.network().arrangement().shifted));
      segment.noisy = static_cast<int32_t>(block.size());
      segment.noisy_start = draft.length();
      segment.shown = block;
      for (int j = 0; j < segment.noisy; ++j) {
        if (block[j] == kNoToken) sites.push_back({draft.tokens, draft.prompt, draft.length() + j});
      }
    }
    calls_.begin();
    const Batch batch = model_.network().batch_of(calls_.inputs, model_.mask_rule(), segments, &cache_);
    const Chooser chooser(setup_, calls_, sites);
    calls_.run(batch, [&] { chooser.choose(model_.unmask(batch, {.cache = &cache_}), batch.latent_ids); });
    const Chosen chosen = chooser.chosen();

    size_t first = 0;
    for (Draft& draft : drafts) {
      std::vector<Token>& block = blocks_[draft.slot];
      std::vector<double> turns(std::ranges::count(block, kNoToken));
      for (size_t i = 0; i < turns.size(); ++i)
        turns[i] = turn(draft.number, sites[first + i].position, chosen.confidences[first + i]);
      const double soonest = std::ranges::min(turns);
      for (size_t i = 0; i < turns.size(); ++i) {
        if (turns[i] > soonest) continue;
        const int j = sites[first + i].position - draft.length();
        block[j] = chosen.tokens[first + i];
        draft.guesses[j] = {block[j], 0, chosen.confidences[first + i]};
      }
      first += turns.size();
      commit_if_whole(draft, block);
    }
  }

 private:
  // A call reveals the masks with the lowest turn. The time at which a mask falls is uniform, and does not
  // depend on the network.
  double turn(int32_t example, int position, float confidence) const {
    constexpr double kLeftFirst = 1e-15;  // breaks ties, and is below a float's spacing
    const SampleConfig& config = setup_.config;
    if (config.sampler == "confidence") {
      return config.threshold < 1 && confidence >= config.threshold ? -2 : position * kLeftFirst - confidence;
    }
    const double time = times_.uniform(example, position);
    return config.sampler == "ancestral" ? std::floor(time * config.updates) : time;
  }

  // Masks behind an end token no longer matter.
  void commit_if_whole(Draft& draft, std::vector<Token>& block) const {
    const auto mask = std::ranges::find(block, kNoToken);
    if (mask != block.end() && std::find(block.begin(), mask, setup_.end) == mask) return;
    draft.tokens.insert(draft.tokens.end(), block.begin(), mask);
    draft.guesses.clear();
  }

  const MaskedModel& model_;
  SamplerSetup setup_;
  Stream times_;
  Calls calls_;
  KvCache cache_;
  std::vector<std::vector<Token>> blocks_;  // by slot
};

}  // namespace

std::unique_ptr<Sampler> masked_sampler(const MaskedModel& model, const SamplerSetup& setup) {
  return std::make_unique<MaskedSampler>(model, setup);
}

// The records of the masked baselines, BD3LM and MDLM.

namespace {

// clang-format off
RecipeKeys keys(ModelConfig& model, SampleConfig& /*sample*/) {
  auto& masked = model.own.of<MaskedConfig>();
  return with_ours({
      {"masked.block", &masked.block, "S, the tokens in a block of BD3LM", 1, 4096},
      {"masked.least_rate", &masked.least_rate, "the lowest t, the share of a block that training masks", 0.001, 1},
      {"masked.most_rate", &masked.most_rate, "the highest; with a narrower range, masks are drawn until their share is in it", 0.001, 1},
      {"masked.weighted", &masked.weighted, "train on the bound's weights 1/t; false: on each example's mean cross-entropy"},
  }, {
      {"masked.by_count", &masked.by_count, "if t has its whole range, mask k of a block's S tokens and weigh them by S/k"},
      {"masked.joint_weight", &masked.joint_weight, "of the next-token loss on the clean tokens", 0, 1e3},
  });
}

Scopes scopes(const ModelConfig& model, const SampleConfig& sample, bool /*conditional*/) {
  return {
      {{"masked.block"}, model.method == "bd3lm" || sample.updates == 0, "the method is " + model.method},
      {{"masked.by_count"}, !model.own.of<MaskedConfig>().is_clipped(), "the range of t is narrowed"},
  };
}

Scopes sampler_scopes(const ModelConfig& /*model*/, const SampleConfig& sample) {
  const std::string cause = "the sampler is " + sample.sampler;
  return with_choice_scopes({
      {{"sample.updates"}, sample.sampler == "ancestral", cause},
      {{"sample.threshold"}, sample.sampler == "confidence", cause},
  }, sample);
}
// clang-format on

void check(const ModelConfig& model) {
  const auto masked = model.own.of<MaskedConfig>();
  require(masked.least_rate <= masked.most_rate, "masked.least_rate must not be above masked.most_rate");
}

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return masked_sampler(dynamic_cast<const MaskedModel&>(model), setup);
}

void resolve(SampleConfig& sample, const ModelConfig& model, bool conditional) {
  if (sample.sampler == "auto" && conditional) sample.sampler = "confidence";
  resolve_choice(sample, conditional);
  if (sample.updates == 0) sample.updates = model.own.of<MaskedConfig>().block;
}

Figures figures(const Model& model, const ModelConfig& config) {
  const auto& own = dynamic_cast<const MaskedModel&>(model);
  const Clock& clock = own.clock();
  const bool is_causal = own.predicts_next_token() || own.network().arrangement().shifted;
  const TrainingRows rows = is_causal ? TrainingRows::kBothAndNextToken : TrainingRows::kBoth;
  Figures drawn = figures_under(clock, rows, model.text(), config.method);
  if (clock.kind() != Clock::kFull) drawn.title += concat(", S = ", clock.window());
  drawn.ladder.remark = "Here u is the chance that a token is still masked.";
  return drawn;
}

template <Clock::Kind kKind>
Method record(const char* name) {
  return {
      .name = name,
      .keys = keys,
      .reads = decoder_keys_and({"model.shifted", "sample.updates", "sample.threshold"}),
      .scopes = scopes,
      .check = check,
      .model = construct<MaskedModel, kKind>,
      .sampling = {.names = {"first-hitting", "ancestral", "confidence"},
                   .make = sampler,
                   .resolve = resolve,
                   .scopes = sampler_scopes,
                   .sweep = "--sampler confidence --sweep eta=0.5,0.9,1"},
      .figures = figures,
      .start = {.methods = {"bd3lm", "mdlm"},
                .from_next_token = [](ModelConfig& model) { model.network.shifted = true; }},
  };
}

const bool registered =
    add_method(record<Clock::kBlock>("bd3lm")) && add_method(record<Clock::kFull>("mdlm"));

}  // namespace
}  // namespace dlm
