#pragma once

#include "data/json_line.h"
#include "eval/score.h"

namespace dlm {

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
