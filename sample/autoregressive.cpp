#include "sample/autoregressive.h"

#include "sample/chooser.h"

namespace dlm {
namespace {

class AutoregressiveSampler : public Sampler {
 public:
  AutoregressiveSampler(const DecoderModel& model, const SamplerSetup& setup)
      : model_(model),
        setup_(setup),
        cache_(model.network().make_cache(setup.slots)),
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
    const Batch batch = model_.batch_of(calls_.inputs, {}, segments, cache_.slot_size);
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

}  // namespace

std::unique_ptr<Sampler> autoregressive_sampler(const DecoderModel& model, const SamplerSetup& setup) {
  return std::make_unique<AutoregressiveSampler>(model, setup);
}

}  // namespace dlm
