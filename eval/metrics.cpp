#include "eval/metrics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <unordered_map>

#include "data/tokenizer.h"
#include "engine/error.h"
#include "eval/metric_words.h"

namespace dlm {
namespace {

constexpr int kBleuOrder = 4;
constexpr const char* kDefaultBleuTokenizer = "google-bert/bert-base-multilingual-cased";

// A text as one number for each word, token or character, so that an n-gram is a substring.
using Units = std::u32string;
using NgramCounts = std::unordered_map<std::u32string_view, int64_t>;

class WordNumbers {
 public:
  Units operator()(const std::vector<std::string>& words) {
    Units units;
    for (const std::string& word : words) units += numbers_.try_emplace(word, numbers_.size()).first->second;
    return units;
  }

 private:
  std::unordered_map<std::string, char32_t> numbers_;
};

struct Example {
  Units hypothesis;
  std::vector<Units> references;
};

struct Corpus {
  const std::vector<std::string>& hypotheses;
  const std::vector<std::vector<std::string>>& references;

  template <class Divide>
  std::vector<Example> divided_by(const Divide& divide) const {
    std::vector<Example> examples(hypotheses.size());
    for (size_t i = 0; i < examples.size(); ++i) {
      examples[i].hypothesis = divide(hypotheses[i]);
      for (const std::string& text : references[i]) examples[i].references.push_back(divide(text));
    }
    return examples;
  }
};

int64_t ngram_total(const Units& units, int n) { return std::max<int64_t>(std::ssize(units) - n + 1, 0); }

NgramCounts count_ngrams(const Units& units, int n) {
  NgramCounts counts;
  for (int64_t i = 0; i < ngram_total(units, n); ++i) ++counts[std::u32string_view(units).substr(i, n)];
  return counts;
}

int64_t overlap(const NgramCounts& ours, const NgramCounts& theirs) {
  int64_t shared = 0;
  for (const auto& [ngram, count] : ours) {
    if (const auto found = theirs.find(ngram); found != theirs.end())
      shared += std::min(count, found->second);
  }
  return shared;
}

// BLEU's sufficient statistics (Papineni et al., 2002).
class BleuCounts {
 public:
  void add(const Example& example) {
    for (int n = 1; n <= kBleuOrder; ++n) {
      NgramCounts most;
      for (const Units& reference : example.references) {
        for (const auto& [ngram, count] : count_ngrams(reference, n))
          most[ngram] = std::max(most[ngram], count);
      }
      matches_[n - 1] += overlap(count_ngrams(example.hypothesis, n), most);
      totals_[n - 1] += ngram_total(example.hypothesis, n);
    }
    // The closest reference gives the length, and the shorter one wins a tie.
    const auto rank = [&](const Units& units) {
      return std::pair(std::abs(std::ssize(units) - std::ssize(example.hypothesis)), units.size());
    };
    reference_length_ +=
        std::ssize(*std::min_element(example.references.begin(), example.references.end(),
                                     [&](const Units& a, const Units& b) { return rank(a) < rank(b); }));
  }

  // Smoothing, as in mteval, credits the k-th order that has no match with 2^-k of one.
  enum Smoothing { kUnsmoothed, kSmoothed };
  double bleu(Smoothing smoothing) const {
    if (matches_.front() == 0 || totals_.back() == 0) return 0;
    double log_precisions = 0, credit = 1;
    for (int i = 0; i < kBleuOrder; ++i) {
      if (matches_[i] == 0) {
        if (smoothing == kUnsmoothed) return 0;
        credit /= 2;
      }
      log_precisions += std::log((matches_[i] > 0 ? static_cast<double>(matches_[i]) : credit) / totals_[i]);
    }
    const double log_brevity = std::min(0.0, 1 - static_cast<double>(reference_length_) / totals_.front());
    return 100 * std::exp(log_brevity + log_precisions / kBleuOrder);
  }

 private:
  std::array<int64_t, kBleuOrder> matches_{}, totals_{};
  int64_t reference_length_ = 0;
};

double corpus_bleu(const std::vector<Example>& examples, BleuCounts::Smoothing smoothing) {
  BleuCounts counts;
  for (const Example& example : examples) counts.add(example);
  return counts.bleu(smoothing);
}

Score word_bleu(const Corpus& corpus) {
  WordNumbers numbers;
  const auto examples = corpus.divided_by([&](const std::string& text) { return numbers(bleu_words(text)); });
  return {"bleu", corpus_bleu(examples, BleuCounts::kSmoothed),
          "corpus BLEU-4 over 13a words, cased, exp smoothing (as sacrebleu)"};
}

std::string bleu_tokenizer_name(const MetricOptions& options) {
  return options.bleu_tokenizer.empty() ? kDefaultBleuTokenizer : options.bleu_tokenizer;
}

Score token_bleu(const Corpus& corpus, const std::string& tokenizer_name) {
  const Tokenizer tokenizer = Tokenizer::load(tokenizer_name);
  const auto examples = corpus.divided_by([&](const std::string& text) {
    const std::vector<Token> tokens = tokenizer.encode(text);
    return Units(tokens.begin(), tokens.end());
  });
  return {"bleu", corpus_bleu(examples, BleuCounts::kUnsmoothed),
          concat("corpus BLEU-4 over the tokens of ", tokenizer_name, ", unsmoothed")};
}

Score paradetox_bleu(const Corpus& corpus) {
  const auto too_short = [](const Units& characters) { return characters.size() < kBleuOrder; };
  double sum = 0;
  size_t scored = 0;
  for (Example& example : corpus.divided_by(code_points)) {
    std::erase_if(example.references, too_short);
    if (too_short(example.hypothesis) || example.references.empty()) continue;
    sum += corpus_bleu({example}, BleuCounts::kUnsmoothed);
    ++scored;
  }
  return {"bleu", scored == 0 ? 0 : sum / scored,
          concat("mean sentence BLEU-4 over characters, unsmoothed, skipping ",
                 corpus.hypotheses.size() - scored, " under 4 characters (as ParaDetox)")};
}

Score bleu(const Corpus& corpus, const MetricOptions& options) {
  if (options.bleu == "paradetox") return paradetox_bleu(corpus);
  if (options.bleu == "tokens") return token_bleu(corpus, bleu_tokenizer_name(options));
  return word_bleu(corpus);
}

int64_t longest_common_subsequence(const Units& a, const Units& b) {
  std::vector<int64_t> lengths(b.size() + 1);  // for the part of `a` so far and each prefix of `b`
  for (const char32_t unit : a) {
    int64_t diagonal = 0;
    for (size_t j = 1; j <= b.size(); ++j) {
      const int64_t above = lengths[j];
      lengths[j] = unit == b[j - 1] ? diagonal + 1 : std::max(above, lengths[j - 1]);
      diagonal = above;
    }
  }
  return lengths.back();
}

double f_measure(int64_t shared, int64_t ours, int64_t theirs) {
  return shared == 0 ? 0 : 2.0 * shared / (ours + theirs);
}

template <int N>
double rouge_n(const Units& a, const Units& b) {
  return f_measure(overlap(count_ngrams(a, N), count_ngrams(b, N)), ngram_total(a, N), ngram_total(b, N));
}

double rouge_l(const Units& a, const Units& b) {
  return f_measure(longest_common_subsequence(a, b), std::ssize(a), std::ssize(b));
}

double mean_of_best(const std::vector<Example>& examples, double (*score)(const Units&, const Units&)) {
  double sum = 0;
  for (const Example& example : examples) {
    double best = 0;
    for (const Units& reference : example.references)
      best = std::max(best, score(example.hypothesis, reference));
    sum += best;
  }
  return 100 * sum / examples.size();
}

void check_variant(const MetricOptions& options) {
  if (options.bleu != "words" && options.bleu != "paradetox" && options.bleu != "tokens") {
    throw InputError(concat("--bleu: '", options.bleu, "' is not one of words, paradetox and tokens"));
  }
  if (options.bleu != "tokens" && !options.bleu_tokenizer.empty()) {
    throw InputError("--bleu-tokenizer needs --bleu tokens");
  }
}

}  // namespace

void check_metric_options(const MetricOptions& options) {
  check_variant(options);
  if (options.bleu == "tokens") Tokenizer::load(bleu_tokenizer_name(options));
}

std::vector<Score> reference_scores(const std::vector<std::string>& hypotheses,
                                    const std::vector<std::vector<std::string>>& references,
                                    const MetricOptions& options) {
  check_variant(options);
  if (hypotheses.empty()) throw InputError("there is no text to score");
  expect(hypotheses.size() == references.size(), hypotheses.size(), " hypotheses have ", references.size(),
         " sets of references");
  for (const auto& alternatives : references) expect(!alternatives.empty(), "a hypothesis has no reference");

  const Corpus corpus{hypotheses, references};
  WordNumbers numbers;
  const auto words = corpus.divided_by(
      [&](const std::string& text) { return numbers(rouge_words(text, options.rouge_stem)); });
  const std::string rouge =
      concat(", best reference, ", options.rouge_stem ? "Porter-stemmed" : "unstemmed", " (as rouge-score)");
  return {bleu(corpus, options),
          {"rouge1", mean_of_best(words, rouge_n<1>), "mean F1 of words" + rouge},
          {"rouge2", mean_of_best(words, rouge_n<2>), "mean F1 of word pairs" + rouge},
          {"rougeL", mean_of_best(words, rouge_l), "mean F1 of the whole text's LCS" + rouge}};
}

Score diversity(const std::vector<std::string>& texts) {
  WordNumbers numbers;
  std::vector<Units> corpus;
  corpus.reserve(texts.size());
  for (const std::string& text : texts) corpus.push_back(numbers(bleu_words(text)));
  double value = 100;
  for (int n = 2; n <= 4; ++n) {
    NgramCounts distinct;
    int64_t total = 0;
    for (const Units& units : corpus) {
      distinct.merge(count_ngrams(units, n));
      total += ngram_total(units, n);
    }
    if (total > 0) value *= static_cast<double>(distinct.size()) / total;
  }
  return {"diversity", value,
          concat("product of the distinct shares of 2-, 3- and 4-grams of 13a words, in ", texts.size(),
                 " texts")};
}

}  // namespace dlm
