#include "train/validation.h"

#include <algorithm>

namespace dlm {

constexpr int kLeastDraws = 256;  // of a bound's noise, over all the rows

int64_t scored_rows(const TrainConfig& config, const Dataset& dataset) {
  const int64_t rows =
      dataset.valid.rows ? std::min<int64_t>(config.valid_rows, dataset.valid.rows->size()) : 0;
  return rows > 0 ? round_up(std::min(config.valid_rows, kLeastDraws), rows) : 0;
}

Validation validate(const Model& model, const Recipe& recipe, const Dataset& dataset, Ranks& ranks) {
  constexpr int kLongestShown = 96;  // tokens
  const TrainConfig& config = recipe.train;
  Validation result;
  if (scored_rows(config, dataset) > 0) {
    result.perplexity =
        measure_perplexity(model, *dataset.valid.rows, config.valid_rows, config.rows_per_micro_batch(),
                           config.seed, ranks, std::min(config.valid_rows, kLeastDraws));
  }
  if (!ranks.leads()) return result;

  const std::vector<Record>& pairs = dataset.valid.pairs;
  const auto source = [&](int64_t i) { return dataset.conditional ? pairs[i].source : std::string(); };
  SampleConfig sampling = recipe.sample.resolved(recipe.model, dataset.conditional);
  if (sampling.max_tokens == 0) sampling.max_tokens = kLongestShown;
  const SampleRequest request{
      dataset.conditional ? std::min<int64_t>(config.samples, std::ssize(pairs)) : config.samples,
      [&](int64_t i) {
        return encode_prompt(source(i), dataset.conditional, recipe.data, dataset.tokenizer, nullptr);
      },
      dataset.tokenizer.special().end, static_cast<uint64_t>(config.seed), config.rows_per_micro_batch()};
  generate(model, sampling, request, [&](int64_t i, const Sample& sample) {
    result.samples.push_back({source(i), {dataset.tokenizer.decode(sample.tokens)}});
  });
  return result;
}

JsonLine& add_overlap(JsonLine& line, const Overlap& overlap) {
  const auto add = [&](const char* key, const std::vector<bool>& seen) {
    if (seen.empty()) return;
    overlap.complete ? line.integer(key, std::ranges::count(seen, true)) : line.number(key, NAN);
  };
  add("rows_seen_in_training", overlap.rows);
  add("sources_seen_in_training", overlap.sources);
  return line;
}

}  // namespace dlm
