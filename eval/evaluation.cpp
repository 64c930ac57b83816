#include "eval/evaluation.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/io/files.h"
#include "data/io/safetensors.h"
#include "data/io/stable_hash.h"
#include "engine/error.h"
#include "engine/tools/profiler.h"

namespace dlm {
namespace {

std::string as_written(const std::string& text, const Tokenizer& tokenizer, size_t most_tokens) {
  std::vector<Token> tokens = tokenizer.encode(text);
  if (most_tokens > 0 && tokens.size() > most_tokens) tokens.resize(most_tokens);
  return tokenizer.decode(tokens);
}

}  // namespace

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
  std::vector<std::string> sources(pairs().size());
  std::ranges::transform(pairs(), sources.begin(), [this](const Record& pair) {
    return provenance_.references.empty() ? pair.source
                                          : as_written(pair.source, tokenizer_, model_.text().target_length);
  });
  return sources;
}

void Evaluation::measure_likelihood() {
  const std::vector<int64_t> rows = spaced_rows(*split_.rows, limit_);
  provenance_.count(split_, overlap_, rows, std::ssize(pairs()));
  likelihood_ = likelihood_scores(model_, tokenizer_, split_, rows, options_, fields_, ranks_);
  for (Score& score : likelihood_) provenance_.place(score, false);
  // A record is one example, however many rows it has. A pair is seen if its source is.
  std::vector<bool> seen;
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t record = split_.record_of_row[rows[i]];
    if (i == 0 || record != split_.record_of_row[rows[i - 1]]) seen.push_back(false);
    if (split_.pairs.empty() ? overlap_.rows[rows[i]] : overlap_.sources[record]) seen.back() = true;
  }
  if (overlap_.complete) likelihood_ = with_unseen(likelihood_, seen, "records");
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

std::vector<Score> Evaluation::scores_of(const Grader& grader, const std::vector<std::string>& texts,
                                         std::vector<Verdict>* verdicts) const {
  std::vector<Score> scores = grader(texts, verdicts);
  for (Score& score : scores) provenance_.place(score, true);
  const std::vector<bool> seen(overlap_.sources.begin(), overlap_.sources.begin() + std::ssize(pairs()));
  return overlap_.complete ? with_unseen(scores, seen, "sources") : scores;
}

Evaluation::Results Evaluation::grade(const Grader& grader, const Evaluation* baseline,
                                      const std::string& baseline_name) const {
  using Scores = std::vector<Score>;
  Results results{fields_};
  provenance_.add_to(results.facts);
  if (baseline != nullptr)
    baseline->provenance_.add_to(results.facts.text("baseline", baseline_name), "baseline_");
  results.likelihood.add(likelihood_, {}, baseline != nullptr ? baseline->likelihood_ : Scores());
  results.likelihood.add_to(results.facts);

  const Scores copied = grader.kind() == Grader::kText && !copies_ ? scores_of(grader, sources()) : Scores();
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
    sheet.add(scores_of(grader, written.texts, &verdicts), copied,
              baseline != nullptr ? baseline->scores_of(grader, baseline->written_[i].texts) : Scores());
    sheet.add(written.speed);
  }
  return results;
}

void Evaluation::score_records(const std::function<void(const ScoredRecord&)>& take) const {
  const bool is_framed = model_.text().conditional || tokenizer_.has_template();  // else none is ever cut
  const auto complete = [&](const ScoredText& scored) {
    ScoredRecord record{scored};
    if (const bool is_seen = overlap_.rows[scored.first_row]; is_seen || overlap_.complete)
      record.is_seen = is_seen;
    if (!split_.pairs.empty()) {
      const Record& pair = split_.pairs[scored.record];
      record.source = pair.source;
      record.scored.text = pair.targets.at(scored.target);
      const RowShape shape = split_.rows->shape(scored.first_row);
      record.is_cut =
          is_framed && (std::ssize(tokenizer_.encode_answer(record.scored.text)) + 1 > shape.target ||
                        std::ssize(tokenizer_.encode_source(pair)) + 2 > shape.prompt);
    }
    take(record);
  };
  score_each(model_, tokenizer_, split_, limit_, options_, complete, ranks_);
}

void Provenance::count(const Split& split, const Overlap& overlap, std::span<const int64_t> scored_rows,
                       int64_t source_count) {
  sources = source_count;
  rows = 0;
  int64_t seen = 0;
  const auto add = [&](int64_t row) {
    ++rows;
    seen += overlap.rows[row];
  };
  std::ranges::for_each(scored_rows, add);
  for (int64_t row = 0; scored_rows.empty() && row < split.rows->size(); ++row) {
    if (split.record_of_row[row] < sources) add(row);
  }
  if (!overlap.complete) return;
  rows_seen = seen;
  sources_seen = std::count(overlap.sources.begin(), overlap.sources.begin() + sources, true);
}

void Provenance::add_to(JsonLine& line, const std::string& prefix) const {
  const auto add_seen = [&line](const std::string& key, std::optional<int64_t> count) {
    count ? line.integer(key, *count) : line.number(key, NAN);
  };
  line.integer(prefix + "step", step)
      .text(prefix + "weights", weights)
      .text(prefix + "weights_hash", weights_hash)
      .text(prefix + "precision", precision)
      .integer(prefix + "seed", seed)
      .text(prefix + "data", data)
      .text(prefix + "data_hash", data_hash)
      .integer(prefix + "rows", rows);
  add_seen(prefix + "rows_seen_in_training", rows_seen);
  if (sources > 0) {
    line.integer(prefix + "sources", sources);
    add_seen(prefix + "sources_seen_in_training", sources_seen);
  }
  line.integer(prefix + "sources_cut", cuts.sources)
      .integer(prefix + "targets_cut", cuts.targets)
      .integer(prefix + "records_dropped", cuts.dropped)
      .integer(prefix + "tokens_dropped", cuts.dropped_tokens)
      .integer(prefix + "unknown_tokens", cuts.unknown_tokens);
}

std::string Provenance::describe() const {
  const auto with_seen = [](int64_t count, const char* noun, std::optional<int64_t> seen) {
    return concat(count, " ", noun, count == 1 ? "" : "s", " (",
                  !seen       ? "perhaps"
                  : *seen > 0 ? concat(*seen)
                              : "none",
                  " seen in training)");
  };
  std::string text = concat(data, ": ", with_seen(rows, "row", rows_seen));
  if (sources > 0) text += ", " + with_seen(sources, "source", sources_seen);
  for (const auto& [count, what] : {std::pair{cuts.sources, "sources cut"},
                                    {cuts.targets, "targets cut"},
                                    {cuts.dropped, "records dropped"},
                                    {cuts.unknown_tokens, "unknown tokens"}}) {
    if (count > 0) text += concat("; ", what, ": ", count);
  }
  return concat(text, "; ", weights, " weights of step ", step, ", seed ", seed);
}

void Provenance::place(Score& score, bool is_of_sources) const {
  if (score.basis.empty()) return;
  score.basis +=
      concat(", ", is_of_sources && sources > 0 ? concat(sources, " sources of ") : "", "data ", data_hash);
  if (is_of_sources && !references.empty()) score.basis += ", decoded references " + references;
}

std::string decode_references(std::vector<Record>& pairs, const Tokenizer& tokenizer, size_t most_tokens) {
  uint64_t hash = 0;
  for (Record& pair : pairs) {
    for (std::string& target : pair.targets) {
      target = as_written(target, tokenizer, most_tokens);
      hash = hash_after(hash, target);
    }
  }
  return fmt::format("{:016x}", hash);
}

// The checksum among the metadata has been checked, and stands for the tensors.
std::string hash_of_weights(const std::string& path) {
  const Metadata metadata = Safetensors(path).metadata();
  const bool is_sealed = metadata.contains("crc32");
  return fmt::format("{:016x}", is_sealed ? stable_hash(nlohmann::json(metadata).dump())
                                          : stable_hash(map_file(path).bytes));
}

}  // namespace dlm
