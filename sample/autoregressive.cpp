#include "sample/autoregressive.h"

#include "sample/chooser.h"

namespace dlm {
namespace {

class AutoregressiveSampler : public Sampler {
 public:
  AutoregressiveSampler(const DecoderModel& model, const SamplerSetup& setup)
      : model_(model),
        cache_(model.network().make_cache(setup.slots)),
        conditions_(model.clean_conditions()),
        choose_(setup) {}

  void advance(std::vector<Draft>& drafts) override {
    std::vector<Segment> segments;
    std::vector<Site> sites;
    for (Draft& draft : drafts) {
      segments.emplace_back(draft.take_uncached()).predictions = 1;
      sites.push_back({draft.tokens, draft.prompt, draft.length()});
    }
    const Batch batch = model_.batch_of({}, segments, cache_.slot_size);
    const Transformer& network = model_.network();
    const Tensor hidden = network(network.embed(batch), conditions_, batch, {.cache = &cache_});
    const std::vector<Token> tokens = choose_(network.logits(hidden), batch.prediction_ids, sites).tokens;
    for (size_t i = 0; i < drafts.size(); ++i) drafts[i].tokens.push_back(tokens[i]);
  }

 private:
  const DecoderModel& model_;
  KvCache cache_;
  Tensor conditions_;
  Chooser choose_;
};

}  // namespace

std::unique_ptr<Sampler> autoregressive_sampler(const DecoderModel& model, const SamplerSetup& setup) {
  return std::make_unique<AutoregressiveSampler>(model, setup);
}

}  // namespace dlm
