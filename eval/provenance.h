#pragma once

#include "data/json_line.h"
#include "data/trained_texts.h"
#include "eval/score.h"

namespace dlm {

// What an evaluation's scores were measured on.
struct Provenance {
  std::string weights, weights_hash, precision;
  int64_t step = 0, seed = 0;
  std::string data, data_hash;  // a name for a reader, and the hash of its text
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

// Of a file's bytes.
std::string file_hash(const std::string& path);

}  // namespace dlm
