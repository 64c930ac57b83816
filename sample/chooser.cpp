#include "sample/chooser.h"

#include <bit>
#include <unordered_set>

namespace dlm {
namespace {

bool has_filters(const SampleConfig& config) {
  return config.top_k != 0 || config.top_p != 1 || config.min_tokens != 0 || config.repetition_penalty != 1 ||
         config.length_penalty != 1;
}

// A text's rows come in order of position, so each one's seen tokens start with those of the row before.
Filters filters_for(const SamplerSetup& setup, std::span<const Site> sites, Parcel& inputs) {
  const SampleConfig& config = setup.config;
  constexpr double kLargestGrowth = 1e6;
  std::vector<int32_t> seen{0}, ranges;  // never empty
  std::vector<float> growth;
  std::unordered_set<Token> distinct;
  const Token* text = nullptr;
  int32_t next = 0;
  for (const Site& site : sites) {
    if (site.known.data() != text) {
      text = site.known.data();
      next = config.penalise_prompt ? 0 : site.prompt;
      distinct.clear();
    }
    for (; config.repetition_penalty != 1 && next < std::min<int64_t>(site.position, std::ssize(site.known));
         ++next) {
      if (text[next] != setup.end && distinct.insert(text[next]).second) seen.push_back(text[next]);
    }
    ranges.insert(ranges.end(),
                  {static_cast<int32_t>(seen.size() - distinct.size()), static_cast<int32_t>(seen.size())});
    const int written = site.position - site.prompt;
    const double power = std::pow(config.length_penalty, std::max(0, written - config.length_penalty_start));
    growth.push_back(written < config.min_tokens || site.is_gap ? kForbidEnd
                                                                : std::min(power - 1, kLargestGrowth));
  }
  seen.resize(std::bit_ceil(seen.size()));  // so that its shape seldom changes
  return {inputs.add(seen),
          inputs.add(ranges, 2),
          static_cast<float>(config.repetition_penalty),
          setup.end,
          inputs.add(growth),
          config.top_k,
          static_cast<float>(config.top_p)};
}

}  // namespace

Chooser::Chooser(const SamplerSetup& setup, Calls& calls, std::span<const Site> sites, int latent)
    : results_(calls.results),
      draw_{static_cast<float>(setup.config.temperature), random_stream(setup.seed, Purpose::kTokenDraw)} {
  if (sites.empty()) return;
  if (has_filters(setup.config) || std::ranges::any_of(sites, &Site::is_gap))
    filters_ = filters_for(setup, sites, calls.inputs);
  const int64_t rows = std::ssize(sites);
  choice_ = {calls.results.reserve(rows, 1, DType::kI32), calls.results.reserve(rows, filters_ ? 1 : 2),
             latent > 0 ? calls.results.reserve(rows, latent) : Tensor()};
}

void Chooser::choose(const Logits& logits, const Tensor& ids) const {
  if (!choice_.token) return;
  const Draw draw{draw_.temperature, draw_.stream, ids};
  filters_ ? pick_tokens(logits, draw, *filters_, choice_) : choose_tokens(logits, draw, choice_);
}

Chosen Chooser::chosen() const {
  return {results_.values<Token>(choice_.token), results_.values<float>(choice_.confidence.col_range(0, 1)),
          results_.values<float>(choice_.estimate)};
}

KeyNames decoder_keys_and(KeyNames more) {
  more.insert(more.end(), {"model.logit_cap", "model.tied", "model.aligned", "model.qk_norm",
                           "model.norm_eps", "model.rope_stretch", "sample.temperature", "sample.top_k",
                           "sample.top_p", "sample.repetition_penalty", "sample.penalise_prompt",
                           "sample.length_penalty", "sample.length_penalty_start", "sample.min_tokens"});
  return more;
}

void resolve_choice(SampleConfig& config, bool conditional) {
  if (config.temperature < 0) config.temperature = conditional ? 0 : 1;
  if (config.estimate == "auto") config.estimate = config.temperature == 0 ? "token" : "soft";
  if (config.estimate == "token" && config.temperature > 0)
    throw InputError("sample.estimate = token needs sample.temperature = 0");
}

Scopes with_choice_scopes(Scopes scopes, const SampleConfig& resolved, bool reads_mean) {
  scopes.insert(
      scopes.end(),
      {{{"sample.top_k", "sample.top_p"},
        resolved.temperature > 0 || reads_mean,
        "sample.temperature is 0, which takes the top token"},
       {{"sample.penalise_prompt"}, resolved.repetition_penalty != 1, "sample.repetition_penalty is 1"},
       {{"sample.length_penalty_start"}, resolved.length_penalty != 1, "sample.length_penalty is 1"}});
  return scopes;
}

void Calls::begin() {
  inputs.clear();
  results.clear();
}

void Calls::run(const Batch& batch, const std::function<void()>& work) {
  std::vector<int64_t> key = inputs.layout();
  key.insert(key.end(), results.layout().begin(), results.layout().end());
  for (const Mask* mask : {&batch.mask, &batch.last_mask})
    key.insert(key.end(), {mask->view.most_queries, mask->view.most_keys});
  key.insert(key.end(), {batch.slot_size, batch.angles.rows()});  // what has grown has moved
  inputs.send();
  replays_.run(std::move(key), work);
  results.receive();
}

}  // namespace dlm
