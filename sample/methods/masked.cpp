#include "models/baselines/masked.h"
#include "sample/chooser.h"
#include "sample/method.h"
#include "sample/sampler.h"

namespace dlm {
namespace {

// Unmasks block after block. Each call predicts the block's masked tokens, and caches the block before if
// that has just been finished. What it reveals depends on the sampler:
//   ancestral      the masks that do not survive the next of N steps. Steps in which all survive take no call
//   first-hitting  one mask, chosen uniformly: the limit of a large N
//   confidence     the most probable, and all whose top probability has reached η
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
    std::vector<Segment> segments;
    std::vector<Site> sites;
    for (Draft& draft : drafts) {
      std::vector<Token>& block = blocks_[draft.slot];
      if (draft.guesses.empty()) open(draft, block);
      Segment& segment = segments.emplace_back(draft.take_uncached(model_.network().arrangement().shifted));
      const int lead = model_.lead(draft.length());
      segment.clean = segment.clean.first(segment.clean.size() - lead);
      segment.noisy_start = draft.cached = draft.length() - lead;
      segment.noisy = static_cast<int32_t>(block.size());
      segment.shown = block;
      for (int j = 0; j < segment.noisy; ++j) {
        const int position = segment.noisy_start + j;
        if (block[j] == kNoToken)
          sites.push_back({draft.tokens, draft.prompt, position, draft.is_gap(position)});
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
      for (size_t i = 0; i < turns.size(); ++i) {
        const Site& site = sites[first + i];
        const bool is_wanted = draft.pattern.empty() || site.is_gap;
        turns[i] = is_wanted ? turn(draft.number, site.position, chosen.confidences[first + i]) : INFINITY;
      }
      const double soonest = std::ranges::min(turns);
      for (size_t i = 0; i < turns.size(); ++i) {
        if (turns[i] > soonest) continue;
        const int position = sites[first + i].position;
        block[position - draft.cached] = chosen.tokens[first + i];
        draft.guesses[position - draft.length()] = {chosen.tokens[first + i], 0,
                                                    chosen.confidences[first + i]};
      }
      first += turns.size();
      commit_if_whole(draft, block);
    }
  }

 private:
  // The next block: any committed tokens that belong to it, and then masks for those that are not known.
  void open(Draft& draft, std::vector<Token>& block) const {
    const Clock& clock = model_.clock();
    const int lead = model_.lead(draft.length()), room = clock.room(draft.prompt);
    const int end = std::min(draft.prompt + room, draft.length() - lead + clock.window());
    draft.limit_to(room);
    block.assign(draft.tokens.end() - lead, draft.tokens.end());
    for (int position = draft.length(); position < end; ++position) {
      block.push_back(draft.known_at(position));
      draft.guesses.push_back(block.back() == kNoToken ? Guess() : Guess{block.back(), 0, 1});
    }
  }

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

  // Masks behind an end token no longer matter, nor those behind a text with gaps.
  void commit_if_whole(Draft& draft, std::vector<Token>& block) const {
    const auto first = block.begin() + model_.lead(draft.length()), mask = std::ranges::find(block, kNoToken);
    const bool is_over =
        draft.pattern.empty() ? std::find(first, mask, setup_.end) != mask : mask - first >= draft.limit;
    if (mask != block.end() && !is_over) return;
    draft.tokens.insert(draft.tokens.end(), first, mask);
    draft.guesses.clear();
  }

  const MaskedModel& model_;
  SamplerSetup setup_;
  Stream times_;
  Calls calls_;
  KvCache cache_;
  std::vector<std::vector<Token>> blocks_;  // by slot
};

// The records of the masked baselines, BD3LM and MDLM.

// clang-format off
RecipeKeys keys(ModelConfig& model, SampleConfig& /*sample*/) {
  auto& masked = model.own.of<MaskedConfig>();
  return with_ours({
      {kFollowsPretrained, "masked.block", &masked.block, "S, the tokens in a block of BD3LM", 1, 4096},
      {"masked.least_rate", &masked.least_rate, "the lowest t, the share of a block that training masks", 0.001, 1},
      {"masked.most_rate", &masked.most_rate, "the highest; with a narrower range, masks are drawn until their share is in it", 0.001, 1},
      {"masked.weighted", &masked.weighted, "train on the bound's weights 1/t; false: on each example's mean cross-entropy"},
      {kAsParent, "masked.as_authors", &masked.as_authors,
       "a dit has adaLN-Zero, and a plain text's blocks start at its first token, as in the authors' code"},
  }, {
      {"masked.by_count", &masked.by_count, "if t has its whole range, mask k of a block's S tokens and weigh them by S/k"},
      {kFollowsPretrained, "masked.joint_weight", &masked.joint_weight, "of the next-token loss on the clean tokens", 0, 1e3},
  });
}

Scopes scopes(const ModelConfig& model, const SampleConfig& sample, bool /*conditional*/) {
  return {
      {{"masked.block"}, model.method == "bd3lm" || sample.updates == 0, "the method is " + model.method},
      {{"model.condition"}, model.own.of<MaskedConfig>().as_authors, "masked.as_authors is false"},
      {{"model.condition"}, model.network.is_dit(), "model.network is " + model.network.network},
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
  require(!masked.as_authors || (masked.joint_weight == 0 && !model.network.shifted),
          "masked.as_authors needs masked.joint_weight = 0 and model.shifted = false");
}

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return std::make_unique<MaskedSampler>(dynamic_cast<const MaskedModel&>(model), setup);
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

void as_released(ModelConfig& model, int block) {
  model.network.logit_cap = 0;
  model.own.of<MaskedConfig>() = {.block = block, .as_authors = true};
}

template <Clock::Kind kKind>
Method record(const char* name) {
  return {
      .name = name,
      .keys = keys,
      .reads = decoder_keys_and({"model.condition", "model.shifted", "sample.updates", "sample.threshold"}),
      .scopes = scopes,
      .check = check,
      .model = construct<MaskedModel, kKind>,
      .sampling = {.names = {"first-hitting", "ancestral", "confidence"},
                   .make = sampler,
                   .resolve = resolve,
                   .scopes = sampler_scopes,
                   .sweep = "--sampler confidence --sweep eta=0.5,0.9,1",
                   .fills_gaps = [](const ModelConfig&,
                                    const SampleConfig&) { return kKind == Clock::kFull; }},
      .figures = figures,
      .start = {.methods = {"bd3lm", "mdlm"},
                .from_next_token = [](ModelConfig& model) { model.network.shifted = true; },
                .as_released = as_released},
  };
}

const bool registered =
    add_method(record<Clock::kBlock>("bd3lm")) && add_method(record<Clock::kFull>("mdlm"));

}  // namespace
}  // namespace dlm
