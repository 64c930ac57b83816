#pragma once

#include "data/json_line.h"
#include "eval/score.h"

namespace dlm {

// Scores with their errors, and beside each copying's and a baseline's where those have the same basis.
class ScoreSheet {
 public:
  void add(const std::vector<Score>& scores, const std::vector<Score>& copied = {},
           const std::vector<Score>& baseline = {});

  void add_to(JsonLine& line) const;
  std::string text(int key_width = 10) const;  // whole lines
  // Column names and cells, for a row of a sweep's table.
  std::vector<std::pair<std::string, std::string>> cells() const;

 private:
  struct Rival {
    double value;
    bool is_bound;
    std::optional<Difference> gain;
  };
  struct Entry {
    Score score;
    std::optional<Rival> copied, baseline;
  };
  std::vector<Entry> entries_;
};

}  // namespace dlm
