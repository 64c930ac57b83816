#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/io/json_line.h"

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

// Follows each score that is a function of sums by the same over the examples that were not seen in training,
// if only some were. `seen` has an entry for each example, and `what` names them.
std::vector<Score> with_unseen(const std::vector<Score>& scores, const std::vector<bool>& seen,
                               const char* what);

// From resampling the examples (Koehn, 2004), of which there must be two or more.
double bootstrap_error(const Statistics& statistics);

struct Difference {
  double value, low, high;  // ours less theirs, and its 95% interval
  double p_value;           // as sacrebleu's --paired-bs
};
constexpr int kResamples = 1000;
constexpr int kFewestPaired = 10;  // fewer examples all favour one side too often by chance
Difference paired_bootstrap(const Statistics& ours, const Statistics& theirs);

// Scores with their errors, and beside each copying's and a baseline's where those have the same basis.
struct ScoreSheet {
  struct Rival {
    double value;
    bool is_bound;
    std::optional<Difference> gain;
  };
  struct Entry {
    Score score;
    std::optional<Rival> copied, baseline;
  };

  void add(const std::vector<Score>& scores, const std::vector<Score>& copied = {},
           const std::vector<Score>& baseline = {});
  void add_to(JsonLine& line) const;

  std::vector<Entry> entries;
};

}  // namespace dlm
