#include <fmt/format.h>

#include <algorithm>

#include "engine/tools/finite_watch.h"
#include "ops/fixed_sum/fixed_sum.h"
#include "ops/muon/muon.h"
#include "sample/prompt.h"
#include "train/run/loop.h"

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
  const auto asked = [&](int64_t i) { return dataset.conditional ? pairs[i] : Record(); };
  SampleConfig sampling = recipe.sample.resolved(recipe.model, dataset.conditional);
  if (sampling.max_tokens == 0) sampling.max_tokens = kLongestShown;
  const SampleRequest request{
      dataset.conditional ? std::min<int64_t>(config.samples, std::ssize(pairs)) : config.samples,
      [&](int64_t i) {
        return make_prompt(asked(i), dataset.conditional, recipe.data, dataset.tokenizer, nullptr).tokens;
      },
      dataset.tokenizer.ends(), static_cast<uint64_t>(config.seed), config.rows_per_micro_batch()};
  generate(model, sampling, request, [&](int64_t i, const Sample& sample) {
    result.samples.push_back({asked(i).source, {dataset.tokenizer.decode(sample.tokens)}});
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

std::string first_non_finite_op(Trainer& trainer, int64_t number) {
  const Parameters& parameters = trainer.model().parameters();
  if (!is_finite(parameters.values())) return "the optimiser";  // of the step before
  fill_zero(parameters.gradients());  // or what the failed step left there would be taken for a result
  std::string own;
  {
    const FiniteWatch watch;
    trainer.step(number);
    // Those two only pass a gradient on.
    if (watch.culprit() != MuonMomentum::kName && watch.culprit() != FixedTake::kName) own = watch.culprit();
  }
  trainer.model().device().synchronize();
  // The ranks hold the micro-batches in order.
  for (const std::string& culprit : trainer.ranks().gather_lists(own)) {
    if (!culprit.empty()) return culprit;
  }
  // What is left writes to buffers that outlive the step, which the watch does not see.
  if (!is_finite(parameters.gradients())) return "the sum of the micro-batches";
  try {
    trainer.collect();
  } catch (const NotFinite& failure) {
    return failure.is_loss ? "the sum of the losses" : SquaredNorm::kName;
  }
  return "";
}

double loss_on_first_rows(const Trainer& trainer, const TrainConfig& config, const Corpus& corpus) {
  constexpr int64_t kRows = 32;
  const std::unique_ptr<Model> model = trainer.averaged_model();
  double nats = 0, tokens = 0;
  for (int32_t i = 0; i < std::min(kRows, int64_t{config.batch} * config.steps); ++i) {
    const NumberedExample example{corpus.at(scheduled_row(config, corpus.size(), 0, i)), i};
    nats += model->likelihoods({&example, 1}, config.seed).front().total();
    tokens += example.shape.target;
  }
  return nats / tokens;
}

void expect_no_divergence(Trainer& trainer, const TrainConfig& config, const Corpus& corpus,
                          double inherited_loss) {
  constexpr double kWorse = 1.1, kLearned = 0.4, kHugeWeight = 1;
  const double trained = loss_on_first_rows(trainer, config, corpus);
  const Tensor matrices =
      trainer.optimizer().average().col_range(0, trainer.model().parameters().span(Group::kMatrices).count);
  const Tensor squares = zeros(matrices.device(), 1, 1);
  squared_norm(matrices, squares);
  const double weight = std::sqrt(read<float>(squares).front() / static_cast<double>(matrices.cols()));
  trainer.restart();
  const double untrained = loss_on_first_rows(trainer, config, corpus);
  // A network whose weights blew up may still have learned how often each token occurs.
  if (trained <= (weight > kHugeWeight ? kLearned * untrained : kWorse * std::max(untrained, inherited_loss)))
    return;
  throw Error(fmt::format(
      "training diverged: the loss on its own rows is {:.4g} a token, against {:.4g} untrained, and the "
      "weights' RMS is {:.2g}; lower train.learning_rate",
      trained, untrained, weight));
}

}  // namespace dlm
