#include "cli/evaluation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cli/held_out.h"
#include "engine/tools/profiler.h"
#include "train/facts.h"
#include "train/trainer.h"

namespace dlm {
namespace {

std::string data_name(const DataOptions& data, bool was_given) {
  if (data.files.empty()) return "the built-in task";
  const std::vector<std::string>& files = was_given || data.valid.empty() ? data.files : data.valid;
  return concat(&files == &data.files && !was_given ? "kept out of " : "", files.front(),
                files.size() > 1 ? concat(" and ", files.size() - 1, " more") : "");
}

// "key=value …" for the keys of the [sample] table that bear on these texts.
std::string sample_settings(const Recipe& recipe) {
  std::vector<std::string> settings;
  for (auto [key, value] : recipe.values()) {
    std::erase(value, '"');
    if (key.starts_with("sample.") && why_idle(key, recipe, {.writes_texts = true}).empty())
      settings.push_back(concat(key.substr(key.find('.') + 1), "=", value));
  }
  return fmt::format("{}", fmt::join(settings, " "));
}

}  // namespace

Evaluation::Evaluation(TrainedRun& run, const DataFlags& data, std::optional<int64_t> limit,
                       std::optional<double> error)
    : run_(run),
      split_(held_out(run, data)),
      overlap_(trained_texts(RunFolder(run.path())).overlap(split_)),
      limit_(limit.value_or(INT64_MAX)),
      options_{static_cast<uint64_t>(run.seed), static_cast<int>(run.batch), error} {
  expect_agreement(run.job.ranks(), {{"the number of rows", concat(split_.rows->size())},
                                     {"the data's hash", split_.hash},
                                     {"-n", concat(limit.value_or(0))},
                                     {"--error", fmt::format("{}", error.value_or(0))}});
  provenance = {.weights = run.weights(),
                .weights_hash = file_hash(RunFolder(run.path()).weights(run.weights())),
                .precision = compute_type(run.recipe.train.precision, *run.device) == DType::kBf16 ? "bf16"
                             : run.recipe.train.precision == "tf32"                                ? "tf32"
                                                                                                   : "fp32",
                .step = run.step,
                .seed = run.seed,
                .data = data_name(run.recipe.data, data.has_files()),
                .data_hash = split_.hash,
                .cuts = split_.cuts};
  provenance.count(split_, overlap_, {}, std::ssize(pairs()));
}

std::span<const Record> Evaluation::pairs() const {
  return std::span(split_.pairs).first(std::min<int64_t>(limit_, std::ssize(split_.pairs)));
}

void Evaluation::measure_likelihood() {
  const std::vector<int64_t> rows = spaced_rows(*split_.rows, limit_);
  provenance.count(split_, overlap_, rows, std::ssize(pairs()));
  likelihood =
      likelihood_scores(*run_.model, run_.tokenizer, split_, rows, options_, fields, run_.job.ranks());
  for (Score& score : likelihood) provenance.place(score, false);
}

void Evaluation::write(int64_t samples) {
  std::vector<std::string> sources(std::max<size_t>(1, pairs().size()));
  std::ranges::transform(pairs(), sources.begin(), &Record::source);
  const std::vector<Prompt> prompts = run_.prompts_of(sources);
  // A source has less room before a text that is still to be written than before its known target.
  provenance.cuts.sources = std::max<int64_t>(
      provenance.cuts.sources,
      std::ranges::count_if(prompts, [](const Prompt& prompt) { return prompt.tokens_cut > 0; }));
  // Warms the caches and the arena, or the first setting alone would pay for that.
  if (run_.samplings.size() > 1) run_.write({prompts.front()}, 1, [](const auto&...) {});
  for (const TrainedRun::Sampling& sampling : run_.samplings)
    written.push_back(write_with(sampling.config, prompts, pairs().empty() ? samples : 1));
}

Evaluation::Written Evaluation::write_with(const SampleConfig& config, const std::vector<Prompt>& prompts,
                                           int64_t repeats) {
  run_.recipe.sample = config;
  run_.start_again();
  Written result{.sampler = config.sampler, .settings = sample_settings(run_.recipe)};
  double calls = 0, tokens = 0, waits = 0;
  const double start = now();
  run_.write(prompts, repeats, [&](const Prompt&, const std::string& text, const Sample& sample) {
    result.texts.push_back(text);
    result.unended += sample.ended ? 0 : 1;
    calls += sample.calls;
    tokens += sample.tokens.size() + (sample.ended ? 1 : 0);
    waits += sample.first_token_seconds;
  });
  const double seconds = now() - start;
  const size_t count = result.texts.size();
  result.calls = {
      {"nfe", calls / count,
       concat("forward passes for each of ", count, " samples, with the ", config.sampler, " sampler",
              result.unended > 0 ? concat("; a limit of length stopped ", result.unended) : "")}};
  result.speed = {
      {"tokens_per_second", tokens / seconds,
       concat("written, end tokens included, with --batch ", run_.batch)},
      {"first_token_seconds", waits / count, "the mean, from when a sample takes its place in the batch"}};
  return result;
}

void Evaluation::copy() {
  Written& copied = written.emplace_back(Written{.sampler = "copy"});
  for (const Record& pair : pairs()) copied.texts.push_back(pair.source);
}

void Evaluation::print_each(bool as_json) const {
  const bool is_bound = run_.model->measure() == Measure::kBound;
  const auto length = [this](const std::string& text) { return std::ssize(run_.tokenizer.encode(text)); };
  const auto print = [&](const ScoredText& scored) {
    const Record* pair = split_.pairs.empty() ? nullptr : &split_.pairs[scored.record];
    const std::string& text = pair != nullptr ? pair->targets.at(scored.target) : scored.text;
    const bool is_seen = overlap_.rows[scored.first_row],
               is_cut = pair != nullptr &&
                        (length(text) + 1 > scored.tokens ||
                         length(pair->source) + 2 > split_.rows->shape(scored.first_row).prompt);
    if (!as_json) {
      return print_result(fmt::format(
          "{:8.4f}{}{} {:5} tokens{}{}  {}", scored.nats,
          is_bound ? fmt::format(" ± {:<7.2g}", scored.error) : "",
          scored.next_token_nats ? fmt::format(" (next-token {:.4f})", *scored.next_token_nats) : "",
          scored.tokens, is_seen ? ", seen in training" : "", is_cut ? ", cut" : "",
          one_line(pair != nullptr ? concat(pair->source, "  →  ", text) : text)));
    }
    JsonLine line;
    line.integer("record", scored.record + 1)
        .number("nats", scored.nats)
        .number("nats_standard_error", scored.error)
        .number("total_nats", scored.nats * scored.tokens)
        .integer("scored_tokens", scored.tokens)
        .number("perplexity", std::exp(scored.nats))
        .boolean("perplexity_is_bound", is_bound);
    if (is_bound) line.integer("draws", scored.draws);
    if (scored.next_token_nats) line.number("next_token_nats", *scored.next_token_nats);
    is_seen || overlap_.complete ? line.boolean("seen_in_training", is_seen)
                                 : line.number("seen_in_training", NAN);
    if (pair != nullptr) line.boolean("cut", is_cut).text("source", pair->source);
    print_result(line.text("text", text).str());
  };
  score_each(*run_.model, run_.tokenizer, split_, limit_, options_, print, run_.job.ranks());
}

}  // namespace dlm
