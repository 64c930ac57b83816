#pragma once

#include <optional>
#include <string>
#include <vector>

#include "eval/score.h"

// Scores of generated text, from 0 to 100. docs/metrics.md defines each protocol.
namespace dlm {

struct MetricOptions {
  std::string bleu = "words";  // or "paradetox" or "tokens"
  std::string bleu_tokenizer;  // for "tokens"; empty for multilingual BERT's, as in Smoothie
  bool rouge_stem = false;
};

// Throws the InputError that reference_scores would. Call it before a long run of sampling.
void check_metric_options(const MetricOptions& options);

// bleu, rouge1, rouge2 and rougeL, less any that these references leave undefined. Each hypothesis has one or
// more. The references alone decide how text divides into words, so all systems get the same protocol.
std::vector<Score> reference_scores(const std::vector<std::string>& hypotheses,
                                    const std::vector<std::vector<std::string>>& references,
                                    const MetricOptions& options);

// The product over n = 2, 3, 4 of the share of the corpus's n-grams that are distinct. Undefined if most
// texts are too short to have them.
std::optional<Score> diversity(const std::vector<std::string>& texts);

}  // namespace dlm
