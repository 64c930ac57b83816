// The record of SW-SetDLM, and its samplers.
#include "models/baselines/setdlm.h"

#include <cmath>

#include "sample/chooser.h"
#include "sample/method.h"

namespace dlm {
namespace {

// A call caches the tokens that the last one revealed, in the order of their positions, and predicts some
// masks, which do not see each other.
//   ancestral    the one mask whose turn comes next, in an order drawn as in training
//   confidence   those within W/2 of the leftmost. It reveals the surest, and all whose top probability
//                reaches η
class SetSampler : public Sampler {
 public:
  SetSampler(const SetModel& model, const SamplerSetup& setup)
      : model_(model), setup_(setup), calls_(model.device()), cache_{setup.slots}, slots_(setup.slots) {}

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    std::vector<Site> sites;
    for (Draft& draft : drafts) {
      Slot& slot = slots_[draft.slot];
      if (draft.calls++ == 0) {
        slot = {.uncached = draft.tokens};
        for (int position = 0; position < draft.prompt; ++position) slot.positions.push_back(position);
      }
      const std::vector<int32_t> asked = masks_to_predict(draft);
      for (const int32_t position : asked) sites.push_back({draft.tokens, draft.prompt, position});
      slot.masks.assign(asked.size(), kNoToken);
      slot.positions.insert(slot.positions.end(), asked.begin(), asked.end());
      const int32_t cached = draft.cached;
      draft.cached += static_cast<int>(slot.uncached.size());
      segments.push_back({.example = draft.number,
                          .clean = slot.uncached,
                          .noisy = static_cast<int32_t>(asked.size()),
                          .noisy_start = draft.cached,
                          .cached = cached,
                          .slot = draft.slot,
                          .shown = slot.masks,
                          .prompt = draft.prompt,
                          .positions = slot.positions});
    }
    calls_.begin();
    const Batch batch = model_.network().batch_of(calls_.inputs, SetModel::kMaskRule, segments, &cache_);
    const Chooser chooser(setup_, calls_, sites);
    calls_.run(batch, [&] { chooser.choose(model_.unmask(batch, {.cache = &cache_}), batch.latent_ids); });
    const Chosen chosen = chooser.chosen();

    int64_t first = 0;
    for (Draft& draft : drafts) {
      const int64_t end = first + std::ssize(slots_[draft.slot].masks);
      const auto top = chosen.confidences.begin();
      const int64_t surest = std::max_element(top + first, top + end) - top;
      slots_[draft.slot] = {};
      for (; first < end; ++first) {
        if (first == surest || (setup_.config.threshold < 1 && top[first] >= setup_.config.threshold))
          reveal(draft, sites[first].position, {chosen.tokens[first], 0, top[first]});
      }
    }
  }

 private:
  // The rows of a draft's next call.
  struct Slot {
    std::vector<Token> uncached, masks;
    std::vector<int32_t> positions;
  };

  // A draft's guesses hold what is revealed behind its leftmost mask. Masks behind an end token are of no
  // use, except to keep to the order of the bound.
  std::vector<int32_t> masks_to_predict(Draft& draft) const {
    const bool is_ancestral = setup_.config.sampler == "ancestral";
    const int width = is_ancestral ? model_.window() : std::max(1, model_.window() / 2);
    draft.guesses.resize(std::min(width, draft.prompt + draft.limit - draft.length()));
    std::vector<int32_t> masks;
    for (int j = 0; j < std::ssize(draft.guesses); ++j) {
      if (draft.guesses[j].token == kNoToken) {
        masks.push_back(draft.length() + j);
      } else if (draft.guesses[j].token == setup_.end && !is_ancestral) {
        break;
      }
    }
    if (!is_ancestral) return masks;
    const Stream stream = random_stream(setup_.seed, Purpose::kMasking);
    return {std::ranges::min(masks, {},
                             [&](int position) { return model_.turn(stream, draft.number, position); })};
  }

  void reveal(Draft& draft, int32_t position, Guess guess) {
    slots_[draft.slot].uncached.push_back(guess.token);
    slots_[draft.slot].positions.push_back(position);
    draft.guesses[position - draft.length()] = guess;
    for (; !draft.guesses.empty() && draft.guesses.front().token != kNoToken;
         draft.guesses.erase(draft.guesses.begin()))
      draft.tokens.push_back(draft.guesses.front().token);
  }

  const SetModel& model_;
  SamplerSetup setup_;
  Calls calls_;
  KvCache cache_;
  std::vector<Slot> slots_;
};

RecipeKeys keys(ModelConfig& model, SampleConfig& /*sample*/) {
  return {{"setdlm.window", &model.own.of<SetConfig>().window,
           "W: a token is revealed before any that stands W places further on", 1, 4096}};
}

Scopes sampler_scopes(const ModelConfig& /*model*/, const SampleConfig& sample) {
  return with_choice_scopes(
      {{{"sample.threshold"}, sample.sampler == "confidence", "the sampler is " + sample.sampler}}, sample);
}

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return std::make_unique<SetSampler>(dynamic_cast<const SetModel&>(model), setup);
}

void resolve(SampleConfig& sample, const ModelConfig& /*model*/, bool conditional) {
  if (sample.sampler == "auto" && conditional) sample.sampler = "confidence";
  resolve_choice(sample, conditional);
}

Figures figures(const Model& model, const ModelConfig& /*config*/) {
  const auto& own = dynamic_cast<const SetModel&>(model);
  const auto under = [&](Clock::Kind kind, int window) {
    return figures_under({kind, window, model.text()}, TrainingRows::kBoth, model.text(),
                         concat("SW-SetDLM, W = ", own.window()));
  };
  Figures drawn = under(Clock::kBlock, 1);
  drawn.mask.remark = "The rows stand in the order in which their tokens are revealed.";
  drawn.ladder = {under(Clock::kSliding, own.window()).ladder.times,
                  "Here u is the chance that a token is still masked."};
  for (std::vector<double>& times : drawn.ladder.times) {
    for (double& u : times) u = std::round(1000 * (1 - std::pow(1 - u, own.exponent()))) / 1000;
  }
  return drawn;
}

const bool registered = add_method({
    .name = "setdlm",
    .keys = keys,
    .reads = decoder_keys_and({"sample.threshold"}),
    .model = construct<SetModel>,
    .sampling = {.names = {"ancestral", "confidence"},
                 .make = sampler,
                 .resolve = resolve,
                 .scopes = sampler_scopes,
                 .sweep = "--sampler confidence --sweep eta=0.5,0.9,1"},
    .figures = figures,
});

}  // namespace
}  // namespace dlm
