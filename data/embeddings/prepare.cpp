#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "data/embeddings/embeddings.h"
#include "engine/error.h"
#include "engine/random.h"

namespace dlm {
namespace {

constexpr double kLearnedRandomShare = 0.5;

using Rows = std::vector<int64_t>;

// All but BERT's [unused…] rows, which training never touched.
Rows rows_in_use(const std::vector<Token>& tokens, const Tokenizer& tokenizer) {
  Rows rows;
  for (int64_t row = 0; row < std::ssize(tokens); ++row) {
    if (!tokenizer.decode(std::span(&tokens[row], 1)).starts_with("[unused")) rows.push_back(row);
  }
  return rows;
}

struct Moments {
  std::vector<double> means, variances;  // of each column
};

Moments moments_of(const View& matrix, const Rows& rows) {
  Moments moments{std::vector<double>(matrix.cols), std::vector<double>(matrix.cols)};
  const double weight = 1.0 / static_cast<double>(std::max<size_t>(rows.size(), 1));
  for (const int64_t r : rows) {
    for (int64_t c = 0; c < matrix.cols; ++c) moments.means[c] += weight * matrix.row<float>(r)[c];
  }
  for (const int64_t r : rows) {
    for (int64_t c = 0; c < matrix.cols; ++c) {
      const double offset = matrix.row<float>(r)[c] - moments.means[c];
      moments.variances[c] += weight * offset * offset;
    }
  }
  return moments;
}

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

// A table on its way to being used.
class Draft {
 public:
  Draft(Tokenizer tokenizer, EmbeddingTable table)
      : tokenizer_(std::move(tokenizer)),
        vectors_(table.rows(), table.width, std::move(table.values)),
        tokens_(std::move(table.tokens)),
        in_use_(rows_in_use(tokens_, tokenizer_)) {}

  void cut_to(const Corpus& corpus) {
    std::vector<bool> occurs(tokenizer_.size());
    for (int64_t i = 0; i < corpus.size(); ++i) {
      for (const Token token : corpus.at(i).tokens) occurs.at(token) = true;
    }
    Rows kept;
    for (int64_t row = 0; row < vectors_.rows; ++row) {
      if (occurs[tokens_[row]] || is_special(tokens_[row])) kept.push_back(row);
    }
    vectors_ = vectors_.select(kept);
    std::erase_if(tokens_, [&](Token token) { return !occurs[token] && !is_special(token); });
    in_use_ = rows_in_use(tokens_, tokenizer_);
  }

  // Principal components.
  void reduce_to(int width) {
    centre(in_use_);
    vectors_ = dot_products(vectors_.view(), principal_axes(vectors_.select(in_use_), width).view());
  }

  // Counts say little about a rare token, and nothing about one that frames a text. Left alone, all such rows
  // would fall onto one point. Returns each row's random share.
  std::vector<double> trust_by(const std::vector<int64_t>& counts, double share) {
    constexpr double kRareCount = 4;  // a token that occurs this often keeps half as much of what was learned
    std::vector<double> shares(vectors_.rows, 1);
    Rows known;
    for (int64_t row = 0; row < vectors_.rows; ++row) {
      const auto count = static_cast<double>(counts[tokens_[row]]);
      if (count == 0 || is_special(tokens_[row])) continue;
      shares[row] = 1 - (1 - share) * count / (count + kRareCount);
      known.push_back(row);
    }
    centre(known);
    return shares;
  }

  // A row keeps sqrt(1 - share) of its direction from the centre, and takes sqrt(share) of a random one.
  void mix(const std::vector<double>& shares, bool equal_norms, uint64_t seed) {
    const Stream stream = random_stream(seed, Purpose::kEmbeddings, 0, kRandomPart);
    const double variance = mean(moments_of(vectors_.view(), in_use_).variances);
    const auto usual_norm =
        static_cast<float>(variance > 0 ? std::sqrt(variance * static_cast<double>(vectors_.cols)) : 1);
#pragma omp parallel for
    for (int64_t r = 0; r < vectors_.rows; ++r) {
      const std::span row = vectors_.row(r);
      const float norm = std::sqrt(dot(row, row));
      const double share = norm > 0 ? shares[r] : 1;
      std::vector<float> random(row.size());
      for (size_t c = 0; share > 0 && c < row.size(); ++c)
        random[c] = static_cast<float>(stream.normal(0, tokens_[r], c));
      set_norm(random, static_cast<float>(std::sqrt(share)));
      set_norm(row, static_cast<float>(std::sqrt(1 - share)));
      add_scaled(row, 1, random);
      set_norm(row, equal_norms || share == 1 ? usual_norm : norm);
    }
  }

  void centre() { centre(in_use_); }
  int64_t rows() const { return vectors_.rows; }

  EmbeddingTable standardised(const std::string& how) && {
    Moments moments = moments_of(vectors_.view(), in_use_);
    if (how == "scalar") {
      const double centre = mean(moments.means);
      for (int64_t c = 0; c < vectors_.cols; ++c)
        moments.variances[c] += std::pow(moments.means[c] - centre, 2);
      moments = {std::vector(vectors_.cols, centre), std::vector(vectors_.cols, mean(moments.variances))};
    }
    if (how != "none") shift_and_scale(moments);
    return {static_cast<int>(vectors_.cols), std::move(vectors_.values), std::move(tokens_)};
  }

 private:
  bool is_special(Token token) const {
    const SpecialTokens special = tokenizer_.special();
    return token == special.begin || token == special.separator || token == special.end;
  }

  void centre(const Rows& by) {
    shift_and_scale({moments_of(vectors_.view(), by).means, std::vector(vectors_.cols, 1.0)});
  }

  // A constant column is only shifted.
  void shift_and_scale(const Moments& moments) {
    std::vector<double> factors(vectors_.cols, 1);
    for (int64_t c = 0; c < vectors_.cols; ++c) {
      if (moments.variances[c] > 1e-20 * moments.means[c] * moments.means[c])
        factors[c] = 1 / std::sqrt(moments.variances[c]);
    }
    for (int64_t r = 0; r < vectors_.rows; ++r) {
      const std::span row = vectors_.row(r);
      for (size_t c = 0; c < row.size(); ++c)
        row[c] = static_cast<float>((row[c] - moments.means[c]) * factors[c]);
    }
  }

  Tokenizer tokenizer_;
  Matrix vectors_;
  std::vector<Token> tokens_;
  Rows in_use_;
};

EmbeddingTable learn_table(const Dataset& dataset, const EmbeddingOptions& options, uint64_t seed) {
  constexpr int kWidestLearned = 4096;
  if (options.width > kWidestLearned)
    throw InputError(concat("embeddings.width: a learned table is at most ", kWidestLearned, " wide"));
  LearnedVectors learned = learn_vectors(*dataset.train, dataset.tokenizer.size(), options, seed);
  std::vector<Token> tokens(dataset.tokenizer.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  Draft draft(dataset.tokenizer, {options.width, std::move(learned.vectors.values), std::move(tokens)});
  if (options.cut) draft.cut_to(*dataset.train);
  const double share = options.random_share < 0 ? kLearnedRandomShare : options.random_share;
  draft.mix(draft.trust_by(learned.counts, share), options.norms != "kept", seed);
  return std::move(draft).standardised(options.standardise);
}

std::span<const float> row_of(const EmbeddingTable& table, int64_t row) {
  return std::span(table.values).subspan(row * table.width, table.width);
}

}  // namespace

EmbeddingTable prepare_table(Embeddings source, const Corpus* corpus, const EmbeddingOptions& options,
                             uint64_t seed) {
  const int width = source.table.width;
  if (options.width > width) {
    throw InputError(concat(options.table, ": its table is ", width, " wide, and cannot be widened to ",
                            options.width, " (embeddings.width)"));
  }
  Draft draft(source.tokenizer, std::move(source.table));
  if (options.cut) draft.cut_to(*corpus);
  if (options.width > 0 && options.width < width) draft.reduce_to(options.width);
  if (options.random_share > 0 || options.norms == "equal") {
    draft.centre();
    draft.mix(std::vector(draft.rows(), std::max(options.random_share, 0.0)), options.norms == "equal", seed);
  }
  return std::move(draft).standardised(options.standardise);
}

std::optional<Embeddings> named_table(const DataOptions& data, const EmbeddingOptions& options,
                                      const Notice& notice) {
  if (options.table.empty()) return std::nullopt;
  Embeddings source = read_embeddings(options.table, notice);
  if (!data.tokenizer.empty() && Tokenizer::load(data.tokenizer).json() != source.tokenizer.json()) {
    throw InputError(concat("data.tokenizer (", data.tokenizer,
                            ") is not the tokenizer of embeddings.table (", options.table,
                            "); a table brings its own, so leave data.tokenizer empty"));
  }
  return source;
}

EmbeddingTable table_for(const Dataset& dataset, std::optional<Embeddings> named, EmbeddingOptions options,
                         int learned_width, uint64_t seed) {
  if (named) return prepare_table(*std::move(named), dataset.train.get(), options, seed);
  if (options.width == 0) options.width = learned_width;
  return learn_table(dataset, options, seed);
}

bool has_equal_norms(const EmbeddingTable& table) {
  constexpr double kSpread = 1.05;
  std::vector<double> squares(table.rows());
  for (int64_t row = 0; row < table.rows(); ++row) squares[row] = dot(row_of(table, row), row_of(table, row));
  return std::ranges::max(squares) <= kSpread * std::ranges::min(squares);
}

Separation check_separation(const EmbeddingTable& table, const Tokenizer& tokenizer, const Notice& notice) {
  constexpr int64_t kProbes = 512, kRowsAtOnce = 4096;
  const View all = Matrix::view_of(table.values, table.width);
  const Rows in_use = rows_in_use(table.tokens, tokenizer);
  const int64_t count = std::min(kProbes, std::ssize(in_use));
  if (count < 2) return {};
  const auto probed = [&](int64_t i) { return in_use[i * std::ssize(in_use) / count]; };
  Matrix probes(count, table.width);
  for (int64_t i = 0; i < count; ++i) std::ranges::copy(row_of(table, probed(i)), probes.row(i).begin());

  // |p - e|² = |p|² + |e|² - 2·p·e
  std::vector<double> nearest(count, INFINITY);
  for (int64_t first = 0; first < all.rows; first += kRowsAtOnce) {
    const Matrix products =
        dot_products(all.row_range(first, std::min(kRowsAtOnce, all.rows - first)), probes.view());
    for (int64_t r = 0; r < products.rows; ++r) {
      const double square = dot(row_of(table, first + r), row_of(table, first + r));
      for (int64_t i = 0; i < count; ++i) {
        const double distance = square - 2 * products.row(r)[i];
        if (distance < nearest[i] && probed(i) != first + r) nearest[i] = distance;
      }
    }
  }
  const double usual = 2 * table.width * mean(moments_of(all, in_use).variances);
  for (int64_t i = 0; i < count; ++i)
    nearest[i] = usual > 0 ? std::max(0.0, nearest[i] + dot(probes.row(i), probes.row(i))) / usual : 0;
  std::sort(nearest.begin(), nearest.end());
  const auto collapsed = std::ranges::lower_bound(nearest, Separation::kCollapsed) - nearest.begin();
  const Separation found{nearest.front(), nearest[count / 2],
                         static_cast<double>(collapsed) / static_cast<double>(count)};
  if (notice && found.collapsed_share > Separation::kTolerated) {
    notice(fmt::format(
        "warning: {:.0f}% of the embeddings lie almost on another, so decoding will confuse their "
        "tokens; raise embeddings.random_share or embeddings.width",
        100 * found.collapsed_share));
  }
  return found;
}

std::vector<Neighbour> neighbours_of(const EmbeddingTable& table, int64_t row, int64_t count) {
  const std::span<const float> own = row_of(table, row);
  const double own_square = dot(own, own);
  std::vector<Neighbour> found;
  for (int64_t other = 0; other < table.rows(); ++other) {
    if (other == row) continue;
    const double product = dot(own, row_of(table, other)),
                 square = dot(row_of(table, other), row_of(table, other));
    found.push_back({table.tokens[other], product == 0 ? 0 : product / std::sqrt(own_square * square),
                     std::max(0.0, own_square + square - 2 * product)});
  }
  std::ranges::stable_sort(found, std::greater(), &Neighbour::cosine);
  found.resize(std::min(count, std::ssize(found)));
  return found;
}

std::string token_name(Token token, const Tokenizer& tokenizer) {
  const SpecialTokens special = tokenizer.special();
  if (token == special.end) return "<end>";
  if (token == special.begin) return "<begin>";
  if (token == special.separator) return "<separator>";
  const std::string text = tokenizer.decode(std::span(&token, 1));
  return text.empty() ? concat("<", token, ">") : text;
}

int64_t row_of(const std::string& word, const Embeddings& embeddings) {
  const auto& [tokenizer, table] = embeddings;
  const auto find = [&embeddings](const std::string& text) {
    const std::vector<Token>& tokens = embeddings.table.tokens;
    return std::ranges::find_if(
               tokens, [&](Token token) { return token_name(token, embeddings.tokenizer) == text; }) -
           tokens.begin();
  };
  for (const std::string& text : {" " + word, word}) {
    if (const int64_t row = find(text); row < table.rows()) return row;
  }
  // It may be spelt otherwise, as in lower case. The unknown token would stand for the doubled word too.
  const std::vector<Token> tokens = tokenizer.encode(" " + word);
  if (tokens.size() == 1 && tokens != tokenizer.encode(" " + word + word)) {
    const auto found = std::ranges::find(table.tokens, tokens[0]);
    if (found != table.tokens.end()) return found - table.tokens.begin();
  }
  std::string pieces;
  for (const Token token : tokens) pieces += concat(" \"", token_name(token, tokenizer), "\"");
  throw InputError(concat("--neighbours ", word, ": the table has no such row",
                          tokens.size() > 1 ? "; the tokenizer reads it as" + pieces : ""));
}

}  // namespace dlm
