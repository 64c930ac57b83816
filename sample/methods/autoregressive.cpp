#include "sample/methods/autoregressive.h"

#include "models/baselines/autoregressive.h"
#include "sample/chooser.h"
#include "sample/method.h"

namespace dlm {
namespace {

class AutoregressiveSampler : public Sampler {
 public:
  AutoregressiveSampler(const DecoderModel& model, const SamplerSetup& setup)
      : model_(model),
        setup_(setup),
        cache_{setup.slots},
        modulations_(model.network().modulations(model.clean_conditions())),
        calls_(model.device()) {}

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    std::vector<Site> sites;
    for (Draft& draft : drafts) {
      segments.emplace_back(draft.take_uncached()).predictions = 1;
      sites.push_back({draft.tokens, draft.prompt, draft.length()});
    }
    calls_.begin();
    const Batch batch = model_.network().batch_of(calls_.inputs, {}, segments, &cache_);
    const Chooser chooser(setup_, calls_, sites);
    calls_.run(batch, [&] {
      const Transformer& network = model_.network();
      const Tensor hidden =
          network(network.embed(batch), {}, batch, {.cache = &cache_, .modulations = &modulations_});
      chooser.choose(network.logits(hidden), batch.prediction_ids);
    });
    const std::vector<Token> tokens = chooser.chosen().tokens;
    for (size_t i = 0; i < drafts.size(); ++i) drafts[i].tokens.push_back(tokens[i]);
  }

 private:
  const DecoderModel& model_;
  SamplerSetup setup_;
  KvCache cache_;
  Modulations modulations_;
  Calls calls_;
};

// The record of the autoregressive baseline.

std::unique_ptr<Sampler> sampler(const Model& model, const SamplerSetup& setup) {
  return autoregressive_sampler(dynamic_cast<const DecoderModel&>(model), setup);
}

void resolve(SampleConfig& sample, const ModelConfig& /*model*/, bool conditional) {
  resolve_choice(sample, conditional);
}

Scopes sampler_scopes(const ModelConfig& /*model*/, const SampleConfig& sample) {
  return with_choice_scopes({}, sample);
}

Figures figures(const Model& model, const ModelConfig& config) {
  Figures drawn =
      figures_under({Clock::kSliding, 1, model.text()}, TrainingRows::kClean, model.text(), config.method);
  drawn.ladder.remark = "Next-token prediction is a window of one.";
  return drawn;
}

const bool registered = add_method({
    .name = "ar",
    .reads = decoder_keys_and({}),
    .model = construct<AutoregressiveModel>,
    .sampling = {.names = {"ar"}, .make = sampler, .resolve = resolve, .scopes = sampler_scopes},
    .figures = figures,
    .start = {.is_next_token = true},
});

}  // namespace

std::unique_ptr<Sampler> autoregressive_sampler(const DecoderModel& model, const SamplerSetup& setup) {
  return std::make_unique<AutoregressiveSampler>(model, setup);
}

}  // namespace dlm
