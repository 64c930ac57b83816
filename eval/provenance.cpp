#include "eval/provenance.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/files.h"
#include "data/stable_hash.h"
#include "engine/error.h"

namespace dlm {

void Provenance::count(const Split& split, const Overlap& overlap, std::span<const int64_t> scored_rows,
                       int64_t source_count) {
  sources = source_count;
  rows = 0;
  int64_t seen = 0;
  const auto add = [&](int64_t row) {
    ++rows;
    seen += overlap.rows[row];
  };
  std::ranges::for_each(scored_rows, add);
  for (int64_t row = 0; scored_rows.empty() && row < split.rows->size(); ++row) {
    if (split.record_of_row[row] < sources) add(row);
  }
  if (!overlap.complete) return;
  rows_seen = seen;
  sources_seen = std::count(overlap.sources.begin(), overlap.sources.begin() + sources, true);
}

void Provenance::add_to(JsonLine& line, const std::string& prefix) const {
  const auto add_seen = [&line](const std::string& key, std::optional<int64_t> count) {
    count ? line.integer(key, *count) : line.number(key, NAN);
  };
  line.integer(prefix + "step", step)
      .text(prefix + "weights", weights)
      .text(prefix + "weights_hash", weights_hash)
      .text(prefix + "precision", precision)
      .integer(prefix + "seed", seed)
      .text(prefix + "data", data)
      .text(prefix + "data_hash", data_hash)
      .integer(prefix + "rows", rows);
  add_seen(prefix + "rows_seen_in_training", rows_seen);
  if (sources > 0) {
    line.integer(prefix + "sources", sources);
    add_seen(prefix + "sources_seen_in_training", sources_seen);
  }
  line.integer(prefix + "sources_cut", cuts.sources)
      .integer(prefix + "targets_cut", cuts.targets)
      .integer(prefix + "records_dropped", cuts.dropped)
      .integer(prefix + "tokens_dropped", cuts.dropped_tokens)
      .integer(prefix + "unknown_tokens", cuts.unknown_tokens);
}

std::string Provenance::describe() const {
  const auto with_seen = [](int64_t count, const char* noun, std::optional<int64_t> seen) {
    return concat(count, " ", noun, count == 1 ? "" : "s", " (",
                  !seen       ? "perhaps"
                  : *seen > 0 ? concat(*seen)
                              : "none",
                  " seen in training)");
  };
  std::string text = concat(data, ": ", with_seen(rows, "row", rows_seen));
  if (sources > 0) text += ", " + with_seen(sources, "source", sources_seen);
  for (const auto& [count, what] : {std::pair{cuts.sources, "sources cut"},
                                    {cuts.targets, "targets cut"},
                                    {cuts.dropped, "records dropped"},
                                    {cuts.unknown_tokens, "unknown tokens"}}) {
    if (count > 0) text += concat("; ", what, ": ", count);
  }
  return concat(text, "; ", weights, " weights of step ", step, ", seed ", seed);
}

void Provenance::place(Score& score, bool is_of_sources) const {
  if (score.basis.empty()) return;
  score.basis +=
      concat(", ", is_of_sources && sources > 0 ? concat(sources, " sources of ") : "", "data ", data_hash);
}

std::string file_hash(const std::string& path) {
  return fmt::format("{:016x}", stable_hash(map_file(path).bytes));
}

}  // namespace dlm
