#include "eval/likelihood.h"

#include <algorithm>

#include "models/decoder/decoder.h"

namespace dlm {
namespace {

// Fewer than `Drawing::least` draws will do, once they hold so many nats that a rare large one, which has not
// come yet, would be within the error.
constexpr int64_t kFirstDraws = 16;
constexpr double kRareNats = 200;

Likelihood plus(const Likelihood& a, const Likelihood& b) {
  return {a.prior + b.prior, a.reconstruction + b.reconstruction, a.diffusion + b.diffusion};
}

// The draws of some rows so far. Draw d of row i is job d·rows + i, whoever runs it and in whichever batch.
class Draws {
 public:
  using Scorer = std::function<std::vector<Likelihood>(Examples)>;

  Draws(Scorer score, const Corpus& corpus, std::span<const int64_t> rows, const Drawing& drawing,
        Ranks& ranks)
      : score_(std::move(score)),
        corpus_(corpus),
        rows_(rows),
        drawing_(drawing),
        ranks_(ranks),
        sums_(rows.size()) {}

  void draw_until(int64_t draws) {
    const int64_t count = std::ssize(rows_), end = draws * count;
    while (jobs_ < end) {
      const int64_t first = jobs_ + int64_t{drawing_.batch} * ranks_.rank();
      std::vector<NumberedExample> examples;
      for (int64_t job = first; job < std::min(first + drawing_.batch, end); ++job) {
        examples.push_back({corpus_.at(rows_[job % count]),
                            static_cast<int32_t>((drawing_.first_number + job) & INT32_MAX)});
      }
      for (const std::vector<Likelihood>& part :
           ranks_.gather_lists(examples.empty() ? std::vector<Likelihood>() : score_(examples))) {
        for (const Likelihood& nats : part) {
          Sum& sum = sums_[jobs_++ % count];
          sum = {plus(sum.nats, nats), sum.squares + nats.total() * nats.total()};
        }
      }
    }
  }

  Perplexity result(bool is_exact) const {
    Perplexity result{.rows = std::ssize(rows_), .draws = jobs_ / std::ssize(rows_)};
    const auto draws = static_cast<double>(result.draws);
    Likelihood all;
    double within = 0, across = 0;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const auto& [nats, squares] = sums_[i];
      all = plus(all, nats);
      within += std::max(0.0, squares - nats.total() * nats.total() / draws);
      result.row_nats.push_back(nats.total() / draws);
      result.tokens += corpus_.shape(rows_[i]).target;
    }
    const double scored = draws * result.tokens;
    result.per_token = {all.prior / scored, all.reconstruction / scored, all.diffusion / scored};
    // The delta method, for a ratio of two sums.
    for (size_t i = 0; i < rows_.size(); ++i)
      across += std::pow(result.row_nats[i] - result.per_token.total() * corpus_.shape(rows_[i]).target, 2);
    across = std::sqrt(across * result.rows / std::max<int64_t>(1, result.rows - 1)) / result.tokens;
    // One draw a row cannot tell its noise from the rows' differences, whose sum is then the bound on it.
    const double seen = draws > 1 ? std::sqrt(within / (draws * (draws - 1))) / result.tokens : across;
    // A sure model errs so rarely that the draws may hold no error yet. One of a nat is allowed for.
    if (!is_exact) result.draw_error = std::hypot(seen, 1 / scored);
    result.standard_error = std::max(across, result.draw_error);
    return result;
  }

 private:
  struct Sum {
    Likelihood nats;
    double squares = 0;
  };

  Scorer score_;
  const Corpus& corpus_;
  std::span<const int64_t> rows_;
  Drawing drawing_;
  Ranks& ranks_;
  std::vector<Sum> sums_;
  int64_t jobs_ = 0;
};

}  // namespace

Perplexity measure_rows(const Model& model, const Corpus& corpus, std::span<const int64_t> rows,
                        const Drawing& drawing, Ranks& ranks) {
  const bool is_exact = model.measure() == Measure::kExact;
  const int64_t most = std::clamp<int64_t>(INT32_MAX / std::ssize(rows), 1, kMostDraws);
  Draws drawn([&](Examples examples) { return model.likelihoods(examples, drawing.seed); }, corpus, rows,
              drawing, ranks);
  const int64_t count = std::ssize(rows), least = is_exact ? 1 : ceil_div(drawing.least, count);
  const bool is_fixed = std::isinf(drawing.error_share);
  for (int64_t draws = is_fixed ? least : std::min(least, ceil_div(kFirstDraws, count));;) {
    drawn.draw_until(draws);
    Perplexity result = drawn.result(is_exact);
    const double nats = std::abs(result.per_token.total()),
                 excess = result.draw_error / std::max(drawing.error_share * nats, drawing.error_nats),
                 to_absorb = std::ceil(kRareNats / (drawing.error_share * nats * result.tokens));
    if (is_fixed || draws >= most) return result;
    if (draws < least && draws < to_absorb) {
      draws = static_cast<int64_t>(std::min<double>(least, std::ceil(1.2 * to_absorb)));
      continue;
    }
    if (!(excess > 1)) return result;
    // Long strides, because looking often would stop on a lucky run.
    draws =
        std::min(most, static_cast<int64_t>(std::ceil(draws * std::clamp(1.2 * excess * excess, 1.5, 8.0))));
  }
}

bool predicts_next_token(const Model& model) {
  const auto* decoder = dynamic_cast<const DecoderModel*>(&model);
  return decoder != nullptr && decoder->predicts_next_token();
}

std::optional<Perplexity> measure_next_token(const Model& model, const Corpus& corpus,
                                             std::span<const int64_t> rows, int batch, Ranks& ranks) {
  if (!predicts_next_token(model) || model.measure() == Measure::kExact) return std::nullopt;
  const auto* decoder = static_cast<const DecoderModel*>(&model);
  Draws drawn([decoder](Examples examples) { return decoder->next_token_likelihoods(examples); }, corpus,
              rows, {.batch = batch}, ranks);
  drawn.draw_until(1);
  return drawn.result(true);
}

std::vector<int64_t> spaced_rows(const Corpus& corpus, int64_t most) {
  const int64_t count = std::min({most, corpus.size(), int64_t{INT32_MAX}});
  std::vector<int64_t> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = corpus.size() / count * i + corpus.size() % count * i / count;
  return rows;
}

Perplexity measure_perplexity(const Model& model, const Corpus& corpus, int64_t most_rows, int batch,
                              uint64_t seed, Ranks& ranks, int64_t least_draws) {
  return measure_rows(model, corpus, spaced_rows(corpus, most_rows), {seed, batch, least_draws}, ranks);
}

}  // namespace dlm
