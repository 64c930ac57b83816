#pragma once

#include "data/corpus/trained_texts.h"
#include "data/io/json_line.h"
#include "eval/grader.h"
#include "eval/likelihood.h"
#include "eval/score.h"
#include "sample/prompt.h"
#include "sample/sampler.h"

namespace dlm {

// What an evaluation's scores were measured on.
struct Provenance {
  std::string weights, weights_hash, precision;
  int64_t step = 0, seed = 0;
  std::string data, data_hash;  // a name for a reader, and the hash of its text
  std::string references;       // their hash, if they were decoded
  Cuts cuts;                    // of all the data

  // Of what was scored: rows by their likelihood, and sources by what was written for them.
  int64_t rows = 0, sources = 0;
  std::optional<int64_t> rows_seen, sources_seen;  // by the run or its ancestors; absent if that is unknown

  // Counts these rows, and the first `source_count` sources with their rows if there are no others.
  void count(const Split& split, const Overlap& overlap, std::span<const int64_t> scored_rows,
             int64_t source_count);
  void add_to(JsonLine& line, const std::string& prefix = "") const;
  std::string describe() const;
  // Completes a score's basis with the data.
  void place(Score& score, bool is_of_sources) const;
};

// Replaces each target by what a perfect model would write, as Smoothie's authors do. Returns a hash of them.
std::string decode_references(std::vector<Record>& pairs, const Tokenizer& tokenizer, size_t most_tokens);

// Of a file's metadata, or of all its bytes if those hold no checksum.
std::string hash_of_weights(const std::string& path);

// One setting of a model's sampler.
struct Writer {
  using Take = std::function<void(const Prompt& prompt, const std::string& text, const Sample& sample)>;

  std::string sampler, settings;
  // Hands over `repeats` texts for each prompt, in order.
  std::function<void(const std::vector<Prompt>& prompts, int64_t repeats, const Take& take)> write;
};

// One model on one split. All the ranks measure and write, and any one can then grade.
class Evaluation {
 public:
  // What one setting wrote, and what that cost.
  struct Written {
    std::vector<std::string> texts;
    std::string sampler, settings;
    int64_t unended = 0;
    std::vector<Score> calls, speed;
  };

  struct Results {
    JsonLine facts;  // that every setting shares, with the likelihood
    ScoreSheet likelihood, copying;
    std::vector<Graded> settings;
  };

  // `trained` is what the model has seen. At most `limit` rows and sources are used.
  Evaluation(const Model& model, const Tokenizer& tokenizer, Split split, const TrainedTexts& trained,
             Provenance provenance, int64_t limit, LikelihoodOptions options, Ranks& ranks);

  const Provenance& provenance() const { return provenance_; }
  std::span<const Record> pairs() const;
  // The pairs' sources, decoded as the references are: what a model that copies would write.
  std::vector<std::string> sources() const;
  const std::vector<Written>& written() const { return written_; }

  void measure_likelihood();
  // For each writer: a text for each of the sources' prompts, or `samples` plain ones.
  void write(const std::vector<Prompt>& prompts, std::span<const Writer> writers, int64_t samples);
  // Has the sources stand in for the model's texts.
  void copy();
  // A baseline has measured and written alike.
  Results grade(const Grader& grader, const Evaluation* baseline, const std::string& baseline_name) const;

  // One target of a record, with what a reader must know of its likelihood.
  struct ScoredRecord {
    ScoredText scored;
    std::optional<std::string> source;
    std::optional<bool> is_seen;  // in training; absent if that is unknown
    bool is_cut = false;
  };
  void score_records(const std::function<void(const ScoredRecord&)>& take) const;

 private:
  Written write_with(const Writer& writer, const std::vector<Prompt>& prompts, int64_t repeats) const;
  std::vector<Score> scores_of(const Grader& grader, const std::vector<std::string>& texts,
                               std::vector<Verdict>* verdicts = nullptr) const;

  const Model& model_;
  const Tokenizer& tokenizer_;
  Split split_;
  Overlap overlap_;
  Provenance provenance_;
  int64_t limit_;
  LikelihoodOptions options_;
  Ranks& ranks_;
  JsonLine fields_;  // that the likelihood was worked out from
  std::vector<Score> likelihood_;
  std::vector<Written> written_;
  bool copies_ = false;
};

}  // namespace dlm
