#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace dlm {

// A few numbers for each example, whose sums give a score. So the score of a resample is cheap.
struct Statistics {
  size_t width = 1;
  std::vector<double> values;  // `width` for each example
  std::function<double(std::span<const double> sums)> score;

  // The first number's sum over the second's, times `scale`.
  static Statistics ratio(double scale);
  void add(std::initializer_list<double> example) { values.insert(values.end(), example); }
  int64_t examples() const { return static_cast<int64_t>(values.size() / width); }
  double of_all() const;
};

struct Score {
  std::string key;  // the JSON field
  double value = 0;
  std::string protocol;  // how it was computed, for a reader
  // Two scores can be compared if they have one and it is equal. A metric gives its variant, and whoever
  // knows the data adds that.
  std::string basis;
  Statistics statistics;        // empty if the score is no function of sums over examples
  std::optional<double> error;  // its standard error, where that is not the bootstrap's
  bool is_bound = false;
};

// From resampling the examples (Koehn, 2004), of which there must be two or more.
double bootstrap_error(const Statistics& statistics);

struct Difference {
  double value, low, high;  // ours less theirs, and its 95% interval
  double p_value;           // as sacrebleu's --paired-bs
};
constexpr int kResamples = 1000;
constexpr int kFewestPaired = 10;  // fewer examples all favour one side too often by chance
Difference paired_bootstrap(const Statistics& ours, const Statistics& theirs);

}  // namespace dlm
