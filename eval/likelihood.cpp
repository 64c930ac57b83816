#include "eval/likelihood.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "data/io/stable_hash.h"

namespace dlm {
namespace {

constexpr double kSetError = 0.02, kTextError = 0.05;
constexpr double kNegligibleNats = 0.001;  // a token, which is 0.1% of a perplexity

// Most of a bound's variance is in rare draws, and the error cannot be told before some have come. Long rows
// meet them sooner, and a rough figure may do without.
Drawing drawing_for(const Split& split, std::span<const int64_t> rows, const LikelihoodOptions& options,
                    double usual_error) {
  double tokens = 0;
  for (const int64_t row : rows) tokens += split.rows->shape(row).target;
  const double error = options.error.value_or(usual_error), roughness = std::max(1.0, error / kTextError);
  const double least = std::clamp(16384 * rows.size() / tokens, 64.0, 512.0) / (roughness * roughness);
  return {options.seed, options.batch, std::max<int64_t>(2, std::llround(least)), error};
}

// Some rows that follow on from each other in one text.
struct Stretch {
  size_t first = 0, count = 0;  // of the chosen rows
  std::vector<Token> targets;
  uint64_t hash = 0;  // of the prompts too
};

Stretch stretch_from(const Split& split, std::span<const int64_t> rows, size_t first) {
  Stretch stretch{first};
  for (size_t i = first;; ++i) {
    const Example example = split.rows->at(rows[i]);
    ++stretch.count;
    stretch.targets.insert(stretch.targets.end(), example.tokens.begin() + example.shape.prompt,
                           example.tokens.end());
    stretch.hash = hash_after(stretch.hash, format_tokens(example.tokens));
    if (example.shape.closed || !split.pairs.empty() || i + 1 == rows.size() || rows[i + 1] != rows[i] + 1 ||
        split.record_of_row[rows[i + 1]] != split.record_of_row[rows[i]])
      return stretch;
  }
}

double nats_in(const Perplexity& result, size_t first, size_t count) {
  return std::accumulate(&result.row_nats[first], &result.row_nats[first] + count, 0.0);
}

// Each record's nats and size.
struct Sizes {
  Statistics by_tokens{2, {}, [](std::span<const double> sums) { return std::exp(sums[0] / sums[1]); }};
  Statistics by_bytes = Statistics::ratio(1 / M_LN2);
  int64_t bytes = 0;

  Sizes(const Perplexity& result, const Split& split, std::span<const int64_t> rows,
        const Tokenizer& tokenizer) {
    for (size_t i = 0; i < rows.size();) {
      const int64_t record = split.record_of_row[rows[i]];
      double nats = 0, tokens = 0, size = 0;
      while (i < rows.size() && split.record_of_row[rows[i]] == record) {
        const Stretch stretch = stretch_from(split, rows, i);
        nats += nats_in(result, i, stretch.count);
        tokens += stretch.targets.size();
        size += tokenizer.decode(stretch.targets).size();
        i += stretch.count;
      }
      by_tokens.add({nats, tokens});
      by_bytes.add({nats, size});
      bytes += static_cast<int64_t>(size);
    }
  }
};

std::string nats_with_error(const Perplexity& result) {
  return fmt::format("{:.4f}{} nats a token", result.per_token.total(),
                     result.standard_error > 0 ? fmt::format(" ± {:.2g}", result.standard_error) : "");
}

}  // namespace

std::vector<Score> likelihood_scores(const Model& model, const Tokenizer& tokenizer, const Split& split,
                                     std::span<const int64_t> rows, const LikelihoodOptions& options,
                                     JsonLine& fields, Ranks& ranks) {
  Drawing drawing = drawing_for(split, rows, options, kSetError);
  if (!options.error) drawing.error_nats = kNegligibleNats;
  const Perplexity result = measure_rows(model, *split.rows, rows, drawing, ranks);
  const Likelihood& nats = result.per_token;
  const std::string in_rows = concat(result.rows, result.rows == 1 ? " row" : " rows"),
                    drawn = fmt::format("; {} of each row {} ± {:.2g} to chance",
                                        result.draws == 1 ? "one draw" : concat(result.draws, " draws"),
                                        result.draws == 1 ? "leaves at most" : "leave", result.draw_error);
  if (model.measure() != Measure::kExact) fields.integer("draws", result.draws);
  const Sizes sizes(result, split, rows, tokenizer);
  if (model.measure() == Measure::kLoss) {
    return {{.key = "loss",
             .value = nats.total(),
             .protocol = concat("the training loss over ", in_rows, drawn, "; this method has no likelihood"),
             .statistics = {2, sizes.by_tokens.values, Statistics::ratio(1).score},
             .error = result.standard_error}};
  }

  const bool is_bound = model.measure() == Measure::kBound;
  fields.boolean("perplexity_is_bound", is_bound)
      .number("nats", nats.total())
      .number("nats_standard_error", result.standard_error)
      .number("nats_draw_error", result.draw_error)
      .integer("scored_tokens", result.tokens)
      .integer("scored_bytes", sizes.bytes);
  std::string how = concat(is_bound ? "an upper bound: " : "exact: ", nats_with_error(result));
  if (is_bound) {
    fields.number("prior_nats", nats.prior)
        .number("reconstruction_nats", nats.reconstruction)
        .number("diffusion_nats", nats.diffusion);
    how += fmt::format(" (prior {:.4f}, reconstruction {:.4f}, diffusion {:.4f})", nats.prior,
                       nats.reconstruction, nats.diffusion);
  }
  const std::string of_bytes = concat("of ", sizes.bytes, " bytes"),
                    of_tokens = fmt::format("{} under tokenizer {:08x}", of_bytes,
                                            stable_hash(tokenizer.json()) >> 32);
  std::vector<Score> scores{
      {"perplexity", result.value(),
       concat(how, ", over ", result.tokens, " target and end tokens in ", in_rows, is_bound ? drawn : ""),
       of_tokens, sizes.by_tokens, result.value() * result.standard_error, is_bound}};
  if (const std::optional<Perplexity> exact =
          measure_next_token(model, *split.rows, rows, options.batch, ranks)) {
    fields.number("next_token_nats", exact->per_token.total());
    scores.push_back(
        {"next_token_perplexity", exact->value(), "exact, from left to right: " + nats_with_error(*exact),
         of_tokens, Sizes(*exact, split, rows, tokenizer).by_tokens, exact->value() * exact->standard_error});
  }
  if (sizes.bytes > 0) {
    const double per_byte = result.tokens / (M_LN2 * sizes.bytes);
    scores.push_back({"bits_per_byte", nats.total() * per_byte,
                      concat(is_bound ? "an upper bound" : "exact", ", over the ", sizes.bytes,
                             " bytes of UTF-8 that those targets decode to"),
                      of_bytes, sizes.by_bytes, result.standard_error * per_byte, is_bound});
  }
  return scores;
}

void score_each(const Model& model, const Tokenizer& tokenizer, const Split& split, int64_t records,
                const LikelihoodOptions& options, const std::function<void(const ScoredText&)>& take,
                Ranks& ranks) {
  const auto record_of = [&split](int64_t row) { return split.record_of_row[row]; };
  std::vector<int64_t> all;
  for (int64_t row = 0; row < split.rows->size(); ++row) {
    if (record_of(row) < records) all.push_back(row);
  }
  std::ranges::stable_sort(all, {}, record_of);
  const std::span<const int64_t> rows = all;
  if (rows.empty()) return;
  // Exact likelihoods fill their batches with other texts, and a bound fills them with its own draws.
  const bool is_exact = model.measure() == Measure::kExact;
  const std::optional<Perplexity> exact =
      is_exact ? measure_rows(model, *split.rows, rows, {.batch = options.batch}, ranks)
               : measure_next_token(model, *split.rows, rows, options.batch, ranks);
  ScoredText text;
  for (size_t first = 0; first < rows.size();) {
    const Stretch stretch = stretch_from(split, rows, first);
    const int64_t record = record_of(rows[first]);
    text = {record, record == text.record ? text.target + 1 : 0, rows[first],
            tokenizer.decode(stretch.targets), std::ssize(stretch.targets)};
    if (exact) text.next_token_nats = nats_in(*exact, first, stretch.count) / text.tokens;
    text.is_bound = !is_exact && !(exact && options.prefers_exact);
    if (!text.is_bound) {
      text.nats = *text.next_token_nats;
    } else {
      const std::span<const int64_t> own = rows.subspan(first, stretch.count);
      Drawing drawing = drawing_for(split, own, options, kTextError);
      drawing.first_number = static_cast<uint32_t>(stretch.hash);
      const Perplexity bound = measure_rows(model, *split.rows, own, drawing, ranks);
      text.nats = bound.per_token.total();
      text.error = bound.draw_error;
      text.draws = bound.draws;
    }
    take(text);
    first += stretch.count;
  }
}

}  // namespace dlm
