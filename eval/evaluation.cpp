#include "eval/evaluation.h"

#include <algorithm>

#include "engine/tools/profiler.h"

namespace dlm {

Evaluation::Evaluation(const Model& model, const Tokenizer& tokenizer, Split split,
                       const TrainedTexts& trained, Provenance provenance, int64_t limit,
                       LikelihoodOptions options, Ranks& ranks)
    : model_(model),
      tokenizer_(tokenizer),
      split_(std::move(split)),
      overlap_(trained.overlap(split_)),
      provenance_(std::move(provenance)),
      limit_(limit),
      options_(options),
      ranks_(ranks) {
  provenance_.seed = static_cast<int64_t>(options_.seed);
  provenance_.data_hash = split_.hash;
  provenance_.cuts = split_.cuts;
  provenance_.count(split_, overlap_, {}, std::ssize(pairs()));
}

std::span<const Record> Evaluation::pairs() const {
  return std::span(split_.pairs).first(std::min<int64_t>(limit_, std::ssize(split_.pairs)));
}

std::vector<std::string> Evaluation::sources() const {
  std::vector<std::string> sources(std::max<size_t>(1, pairs().size()));
  std::ranges::transform(pairs(), sources.begin(), &Record::source);
  return sources;
}

void Evaluation::measure_likelihood() {
  const std::vector<int64_t> rows = spaced_rows(*split_.rows, limit_);
  provenance_.count(split_, overlap_, rows, std::ssize(pairs()));
  likelihood_ = likelihood_scores(model_, tokenizer_, split_, rows, options_, fields_, ranks_);
  for (Score& score : likelihood_) provenance_.place(score, false);
}

void Evaluation::write(const std::vector<Prompt>& prompts, std::span<const Writer> writers, int64_t samples) {
  // A source has less room before a text that is still to be written than before its known target.
  provenance_.cuts.sources = std::max<int64_t>(
      provenance_.cuts.sources,
      std::ranges::count_if(prompts, [](const Prompt& prompt) { return prompt.tokens_cut > 0; }));
  // Warms the caches and the arena, or the first setting alone would pay for that.
  if (writers.size() > 1) writers.front().write({prompts.front()}, 1, [](const auto&...) {});
  for (const Writer& writer : writers)
    written_.push_back(write_with(writer, prompts, pairs().empty() ? samples : 1));
}

Evaluation::Written Evaluation::write_with(const Writer& writer, const std::vector<Prompt>& prompts,
                                           int64_t repeats) const {
  Written result{.sampler = writer.sampler, .settings = writer.settings};
  double calls = 0, tokens = 0, waits = 0;
  const double start = now();
  writer.write(prompts, repeats, [&](const Prompt&, const std::string& text, const Sample& sample) {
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
       concat("forward passes for each of ", count, " samples, with the ", writer.sampler, " sampler",
              result.unended > 0 ? concat("; a limit of length stopped ", result.unended) : "")}};
  result.speed = {
      {"tokens_per_second", tokens / seconds,
       concat("written, end tokens included, with --batch ", options_.batch)},
      {"first_token_seconds", waits / count, "the mean, from when a sample takes its place in the batch"}};
  return result;
}

void Evaluation::copy() {
  copies_ = true;
  written_.push_back({.texts = sources(), .sampler = "copy"});
}

Evaluation::Results Evaluation::grade(const Grader& grader, const Evaluation* baseline,
                                      const std::string& baseline_name) const {
  using Scores = std::vector<Score>;
  const auto scores_of = [&](const std::vector<std::string>& texts,
                             std::vector<Verdict>* verdicts = nullptr) {
    Scores scores = grader(texts, verdicts);
    for (Score& score : scores) provenance_.place(score, true);
    return scores;
  };
  Results results{fields_};
  provenance_.add_to(results.facts);
  if (baseline != nullptr)
    baseline->provenance_.add_to(results.facts.text("baseline", baseline_name), "baseline_");
  results.likelihood.add(likelihood_, {}, baseline != nullptr ? baseline->likelihood_ : Scores());
  results.likelihood.add_to(results.facts);

  const Scores copied = grader.kind() == Grader::kText && !copies_ ? scores_of(grader.sources()) : Scores();
  results.copying.add(copied);
  for (size_t i = 0; i < written_.size(); ++i) {
    const Written& written = written_[i];
    auto& [facts, sheet, verdicts] = results.settings.emplace_back(Graded{results.facts});
    facts.text("sampler", written.sampler)
        .integer("batch", options_.batch)
        .integer("samples", std::ssize(written.texts))
        .integer("empty_samples", std::ranges::count(written.texts, ""));
    if (!copies_) facts.integer("unended_samples", written.unended).text("sample_settings", written.settings);
    sheet.add(written.calls);
    sheet.add(scores_of(written.texts, &verdicts), copied,
              baseline != nullptr ? scores_of(baseline->written_[i].texts) : Scores());
    sheet.add(written.speed);
  }
  return results;
}

void Evaluation::score_records(const std::function<void(const ScoredRecord&)>& take) const {
  const auto length = [this](const std::string& text) { return std::ssize(tokenizer_.encode(text)); };
  const auto complete = [&](const ScoredText& scored) {
    ScoredRecord record{scored};
    if (const bool is_seen = overlap_.rows[scored.first_row]; is_seen || overlap_.complete)
      record.is_seen = is_seen;
    if (!split_.pairs.empty()) {
      const Record& pair = split_.pairs[scored.record];
      record.source = pair.source;
      record.scored.text = pair.targets.at(scored.target);
      record.is_cut = length(record.scored.text) + 1 > scored.tokens ||
                      length(pair.source) + 2 > split_.rows->shape(scored.first_row).prompt;
    }
    take(record);
  };
  score_each(model_, tokenizer_, split_, limit_, options_, complete, ranks_);
}

}  // namespace dlm
