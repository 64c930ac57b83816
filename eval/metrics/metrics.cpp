#include "eval/metrics/metrics.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <unordered_map>
#include <utility>

#include "data/tokenizer/tokenizer.h"
#include "engine/error.h"
#include "eval/metrics/metric_words.h"

namespace dlm {
namespace {

constexpr int kBleuOrder = 4;
constexpr const char* kDefaultBleuTokenizer = "google-bert/bert-base-multilingual-cased";

// A text as one number for each word, token or character.
using Units = std::u32string;
// With repeats, and each with up to four units side by side.
using Ngrams = std::vector<unsigned __int128>;

class WordNumbers {
 public:
  Units operator()(const std::vector<std::string>& words) {
    Units units;
    for (const std::string& word : words) units += numbers_.try_emplace(word, numbers_.size()).first->second;
    return units;
  }
  size_t size() const { return numbers_.size(); }

 private:
  std::unordered_map<std::string, char32_t> numbers_;
};

struct Example {
  Units hypothesis;
  std::vector<Units> references;
};

// Which sets of texts need more than the standard packages' words. Those that quote a foreign word do not.
class Scripts {
 public:
  explicit Scripts(const std::vector<std::vector<std::string>>& sets) : letters_(sets.size()) {
    for (size_t i = 0; i < sets.size(); ++i) {
      for (const std::string& text : sets[i]) letters_[i].count(text);
      all_ = {all_.latin + letters_[i].latin, all_.other + letters_[i].other};
    }
  }

  bool is_foreign() const { return 10 * all_.other > all_.latin + all_.other; }
  bool is_foreign(size_t i) const {
    return is_foreign() || (letters_[i].latin == 0 && letters_[i].other > 0);
  }
  // Whether a set that is foreign has letters of this kind.
  bool has(int64_t Letters::*kind) const {
    for (size_t i = 0; i < letters_.size(); ++i) {
      if (is_foreign(i) && letters_[i].*kind > 0) return true;
    }
    return false;
  }

 private:
  std::vector<Letters> letters_;
  Letters all_;
};

struct Corpus {
  const std::vector<std::string>& hypotheses;
  const std::vector<std::vector<std::string>>& references;
  Scripts scripts{references};

  // `divide` takes a text, and whether its example is foreign.
  template <class Divide>
  std::vector<Example> divided_by(const Divide& divide) const {
    std::vector<Example> examples(hypotheses.size());
    for (size_t i = 0; i < examples.size(); ++i) {
      examples[i].hypothesis = divide(hypotheses[i], scripts.is_foreign(i));
      for (const std::string& text : references[i])
        examples[i].references.push_back(divide(text, scripts.is_foreign(i)));
    }
    return examples;
  }
};

int64_t longest_reference(const std::vector<Example>& examples) {
  int64_t longest = 0;
  for (const Example& example : examples) {
    for (const Units& reference : example.references)
      longest = std::max<int64_t>(longest, std::ssize(reference));
  }
  return longest;
}

Score scored(std::string key, Statistics statistics, std::string protocol, std::string variant) {
  return {std::move(key), statistics.of_all(), std::move(protocol), std::move(variant),
          std::move(statistics)};
}

int64_t ngram_total(const Units& units, int n) { return std::max<int64_t>(std::ssize(units) - n + 1, 0); }

Ngrams sorted_ngrams(std::span<const Units> texts, int n) {
  Ngrams ngrams;
  for (const Units& units : texts) {
    for (int64_t i = 0; i < ngram_total(units, n); ++i) {
      Ngrams::value_type& ngram = ngrams.emplace_back();
      for (int j = 0; j < n; ++j) ngram = ngram << 32 | units[i + j];
    }
  }
  std::ranges::sort(ngrams);
  return ngrams;
}

// Each n-gram counts as often as it is in the text, and in the one of the others that has it most.
int64_t overlap(const Units& text, std::span<const Units> others, int n) {
  Ngrams most, shared;
  for (const Units& other : others)
    std::ranges::set_union(std::exchange(most, {}), sorted_ngrams({&other, 1}, n), std::back_inserter(most));
  std::ranges::set_intersection(sorted_ngrams({&text, 1}, n), most, std::back_inserter(shared));
  return std::ssize(shared);
}

// BLEU's sufficient statistics (Papineni et al., 2002): each order's matches and total, and then the
// reference's length.
using BleuCounts = std::array<double, 2 * kBleuOrder + 1>;

BleuCounts bleu_counts(const Example& example) {
  BleuCounts counts{};
  for (int n = 1; n <= kBleuOrder; ++n) {
    counts[2 * n - 2] = overlap(example.hypothesis, example.references, n);
    counts[2 * n - 1] = ngram_total(example.hypothesis, n);
  }
  // The closest reference gives the length, and the shorter one wins a tie.
  const auto rank = [&](const Units& units) {
    return std::pair(std::abs(std::ssize(units) - std::ssize(example.hypothesis)), units.size());
  };
  counts.back() = std::ranges::min_element(example.references, {}, rank)->size();
  return counts;
}

// Smoothing, as in mteval, credits the k-th order that has no match with 2^-k of one.
enum Smoothing { kUnsmoothed, kSmoothed };
double bleu_of(std::span<const double> counts, Smoothing smoothing, int64_t order = kBleuOrder) {
  double log_precisions = 0, credit = 1;
  for (int64_t i = 0; i < order; ++i) {
    const double matches = counts[2 * i], total = counts[2 * i + 1];
    if (total == 0 || (matches == 0 && (i == 0 || smoothing == kUnsmoothed))) return 0;
    if (matches == 0) credit /= 2;
    log_precisions += std::log((matches > 0 ? matches : credit) / total);
  }
  const double log_brevity = std::min(0.0, 1 - counts.back() / counts[1]);
  return 100 * std::exp(log_brevity + log_precisions / order);
}

Statistics corpus_bleu(const std::vector<Example>& examples, Smoothing smoothing,
                       int64_t order = kBleuOrder) {
  Statistics statistics{
      BleuCounts().size(), {}, [=](std::span<const double> sums) { return bleu_of(sums, smoothing, order); }};
  statistics.values.resize(examples.size() * statistics.width);
#pragma omp parallel for if (examples.size() > 1000)
  for (size_t i = 0; i < examples.size(); ++i)
    std::ranges::copy(bleu_counts(examples[i]), &statistics.values[i * statistics.width]);
  return statistics;
}

std::string words_13a(const Scripts& scripts) {
  return scripts.has(&Letters::unspaced) ? "13a words and the characters of unspaced scripts" : "13a words";
}

// Where long words make every reference shorter than four, the longest one sets the order.
Score word_bleu(const Corpus& corpus) {
  WordNumbers numbers;
  const auto examples = corpus.divided_by(
      [&](const std::string& text, bool is_foreign) { return numbers(bleu_words(text, is_foreign)); });
  const int64_t order = corpus.scripts.is_foreign()
                            ? std::clamp<int64_t>(longest_reference(examples), 1, kBleuOrder)
                            : kBleuOrder;
  const bool is_standard = order == kBleuOrder && !corpus.scripts.has(&Letters::unspaced);
  return scored("bleu", corpus_bleu(examples, kSmoothed, order),
                concat("corpus BLEU-", order, " over ", words_13a(corpus.scripts), ", cased, exp smoothing",
                       is_standard ? " (as sacrebleu)" : "",
                       longest_reference(examples) < order ? "; no reference has 4 words to match" : ""),
                "over words");
}

std::string bleu_tokenizer_name(const MetricOptions& options) {
  return options.bleu_tokenizer.empty() ? kDefaultBleuTokenizer : options.bleu_tokenizer;
}

Score token_bleu(const Corpus& corpus, const std::string& tokenizer_name) {
  const Tokenizer tokenizer = Tokenizer::load(tokenizer_name);
  const auto examples = corpus.divided_by([&](const std::string& text, bool) {
    const std::vector<Token> tokens = tokenizer.encode(text);
    return Units(tokens.begin(), tokens.end());
  });
  return scored("bleu", corpus_bleu(examples, kUnsmoothed),
                concat("corpus BLEU-4 over the tokens of ", tokenizer_name, ", unsmoothed"),
                concat("over the tokens of ", tokenizer_name));
}

std::optional<Score> paradetox_bleu(const Corpus& corpus) {
  const auto too_short = [](const Units& characters) { return characters.size() < kBleuOrder; };
  Statistics statistics = Statistics::ratio(1);
  int64_t skipped = 0;
  for (Example& example : corpus.divided_by([](const std::string&text, bool) { return code_points(text); })) {
    std::erase_if(example.references, too_short);
    const bool is_skipped = too_short(example.hypothesis) || example.references.empty();
    statistics.add({is_skipped ? 0 : bleu_of(bleu_counts(example), kUnsmoothed), is_skipped ? 0.0 : 1.0});
    skipped += is_skipped;
  }
  if (skipped == statistics.examples()) return std::nullopt;
  return scored("bleu", statistics,
                concat("mean sentence BLEU-4 over characters, unsmoothed, skipping ", skipped,
                       " under 4 characters (as ParaDetox)"),
                "over characters");
}

std::optional<Score> bleu(const Corpus& corpus, const MetricOptions& options) {
  if (options.bleu == "paradetox") return paradetox_bleu(corpus);
  if (options.bleu == "tokens") return token_bleu(corpus, bleu_tokenizer_name(options));
  return word_bleu(corpus);
}

// Hyyrö's bit-parallel form (2004), over 64 units of `b` at a time. A zero bit of `row` marks a unit of `b`
// at which the length grows. `places` has a zero for each distinct unit, and is left so.
int64_t longest_common_subsequence(const Units& a, const Units& b, std::vector<uint64_t>& places) {
  constexpr int64_t kMostWords = 1 << 18;
  if (std::ssize(a) * std::ssize(b) > kMostWords * kMostWords) {
    throw InputError(concat("a text of ", a.size(), " words has a reference of ", b.size(),
                            ", and ROUGE-L compares at most ", kMostWords, " with as many"));
  }
  std::vector<uint8_t> carries(a.size());
  int64_t length = 0;
  for (size_t first = 0; first < b.size(); first += 64) {
    const std::u32string_view part = std::u32string_view(b).substr(first, 64);
    for (size_t j = 0; j < part.size(); ++j) places[part[j]] |= uint64_t{1} << j;
    uint64_t row = ~uint64_t{0};
    for (size_t i = 0; i < a.size(); ++i) {
      const uint64_t matches = row & places[a[i]], sum = row + matches + carries[i];
      carries[i] = (matches | (row & ~sum)) >> 63;
      row = sum | (row - matches);
    }
    length += std::popcount(~row);
    for (const char32_t unit : part) places[unit] = 0;
  }
  return length;
}

double f_measure(int64_t shared, int64_t ours, int64_t theirs) {
  return shared == 0 ? 0 : 2.0 * shared / (ours + theirs);
}

template <int N>
double rouge_n(const Units& a, const Units& b) {
  return f_measure(overlap(a, {&b, 1}, N), ngram_total(a, N), ngram_total(b, N));
}

template <class Measure>
Statistics mean_of_best(const std::vector<Example>& examples, const Measure& measure) {
  Statistics statistics = Statistics::ratio(100);
  for (const Example& example : examples) {
    double best = 0;
    for (const Units& reference : example.references)
      best = std::max(best, measure(example.hypothesis, reference));
    statistics.add({best, 1});
  }
  return statistics;
}

std::vector<Score> rouges(const Corpus& corpus, bool stem) {
  WordNumbers numbers;
  const auto words = corpus.divided_by(
      [&](const std::string& text, bool is_foreign) { return numbers(rouge_words(text, stem, is_foreign)); });
  if (longest_reference(words) == 0) return {};
  std::vector<uint64_t> places(numbers.size());
  const auto rouge_l = [&](const Units& a, const Units& b) {
    return f_measure(longest_common_subsequence(a, b, places), std::ssize(a), std::ssize(b));
  };
  const std::string variant = stem ? "Porter-stemmed" : "unstemmed",
                    how = concat(", best reference, ", variant,
                                 corpus.scripts.has(&Letters::unspaced)
                                     ? ", in any script, with the characters of unspaced ones as words"
                                 : corpus.scripts.has(&Letters::other) ? ", in any script"
                                                                       : " (as rouge-score)");
  return {scored("rouge1", mean_of_best(words, rouge_n<1>), "mean F1 of words" + how, variant),
          scored("rouge2", mean_of_best(words, rouge_n<2>), "mean F1 of word pairs" + how, variant),
          scored("rougeL", mean_of_best(words, rouge_l), "mean F1 of the whole text's LCS" + how, variant)};
}

}  // namespace

void check_metric_options(const MetricOptions& options) {
  if (options.bleu != "tokens" && !options.bleu_tokenizer.empty())
    throw InputError("--bleu-tokenizer needs --bleu tokens");
  if (options.bleu == "tokens") Tokenizer::load(bleu_tokenizer_name(options));
}

std::vector<Score> reference_scores(const std::vector<std::string>& hypotheses,
                                    const std::vector<std::vector<std::string>>& references,
                                    const MetricOptions& options) {
  if (hypotheses.empty()) throw InputError("there is no text to score");
  expect(hypotheses.size() == references.size(), hypotheses.size(), " hypotheses have ", references.size(),
         " sets of references");
  for (const auto& alternatives : references) expect(!alternatives.empty(), "a hypothesis has no reference");

  const Corpus corpus{hypotheses, references};
  std::vector<Score> scores = rouges(corpus, options.rouge_stem);
  if (std::optional<Score> score = bleu(corpus, options)) scores.insert(scores.begin(), std::move(*score));
  return scores;
}

std::optional<Score> diversity(const std::vector<std::string>& texts) {
  constexpr size_t kLongest = 4;
  const Scripts scripts({texts});
  WordNumbers numbers;
  std::vector<Units> corpus;
  size_t too_short = 0;
  for (const std::string& text : texts)
    too_short += corpus.emplace_back(numbers(bleu_words(text, scripts.is_foreign()))).size() < kLongest;
  if (texts.empty() || 2 * too_short > texts.size()) return std::nullopt;
  double value = 100;
  for (int n = 2; n <= 4; ++n) {
    Ngrams all = sorted_ngrams(corpus, n);
    value *= static_cast<double>(std::unique(all.begin(), all.end()) - all.begin()) / all.size();
  }
  return Score{"diversity", value,
               concat("product of the distinct shares of 2-, 3- and 4-grams of ", words_13a(scripts), ", in ",
                      texts.size(), texts.size() == 1 ? " text" : " texts",
                      too_short > 0 ? concat(", of which ", too_short, " have under 4 words") : ""),
               concat("of ", texts.size(), " texts")};
}

}  // namespace dlm
