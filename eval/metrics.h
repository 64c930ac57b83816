#pragma once

#include <string>
#include <vector>

// Scores of generated text. docs/metrics.md defines each protocol.
namespace dlm {

struct Score {
  std::string key;       // the JSON field
  double value = 0;      // from 0 to 100
  std::string protocol;  // what a reader needs to compare the value with another
};

struct MetricOptions {
  std::string bleu = "words";  // or "paradetox" or "tokens"
  std::string bleu_tokenizer;  // for "tokens"; empty for multilingual BERT's, as in Smoothie
  bool rouge_stem = false;
};

// Throws the InputError that reference_scores would. Call it before a long run of sampling.
void check_metric_options(const MetricOptions& options);

// bleu, rouge1, rouge2 and rougeL. Each hypothesis has one or more references.
std::vector<Score> reference_scores(const std::vector<std::string>& hypotheses,
                                    const std::vector<std::vector<std::string>>& references,
                                    const MetricOptions& options);

// The product over n = 2, 3, 4 of the share of the corpus's n-grams that are distinct.
Score diversity(const std::vector<std::string>& texts);

}  // namespace dlm
