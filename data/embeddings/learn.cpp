#include "data/embeddings/embeddings.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/random.h"

namespace dlm {
namespace {

constexpr int64_t kMostTokensRead = 1 << 23, kMostPairs = 1 << 24, kLeastPairsOfToken = 16;

struct Entry {
  Token column;
  float value;
};
using Sparse = std::vector<std::vector<Entry>>;  // by row

struct Cooccurrences {
  Sparse pairs;                // X[i, j] = Σ 1 / distance, over the places where j is within the window of i
  std::vector<double> totals;  // Σ_j X[i, j], with the pairs that were dropped to save memory
  std::vector<int64_t> counts;  // of each token
};

// Rows in a random order, with kNoToken before and after each.
std::vector<Token> sample_of(const Corpus& corpus, uint64_t seed) {
  const Stream order = random_stream(seed, Purpose::kEmbeddings, 0, kCorpusOrder);
  std::vector<Token> text{kNoToken};
  for (int64_t i = 0; i < corpus.size() && std::ssize(text) < kMostTokensRead; ++i) {
    const Example example = corpus.at(permute(i, corpus.size(), order));
    text.insert(text.end(), example.tokens.begin(), example.tokens.end());
    text.push_back(kNoToken);
  }
  return text;
}

Cooccurrences count_pairs(const std::vector<Token>& text, int vocabulary) {
  constexpr int kWindow = 2;  // tokens on each side
  std::vector<std::vector<int32_t>> places(vocabulary);
  for (int32_t place = 0; place < std::ssize(text); ++place) {
    if (text[place] != kNoToken) places[text[place]].push_back(place);
  }
  Cooccurrences found{Sparse(vocabulary), std::vector<double>(vocabulary), std::vector<int64_t>(vocabulary)};
#pragma omp parallel
  {
    std::vector<double> sums(vocabulary);
    std::vector<Entry> row;
#pragma omp for schedule(dynamic, 16)
    for (Token token = 0; token < vocabulary; ++token) {
      row.clear();
      for (const int32_t place : places[token]) {
        for (const int side : {-1, 1}) {
          for (int distance = 1; distance <= kWindow && text[place + side * distance] != kNoToken;
               ++distance) {
            const Token other = text[place + side * distance];
            if (sums[other] == 0) row.push_back({other, 0});
            sums[other] += 1.0 / distance;
          }
        }
      }
      for (Entry& entry : row) {
        found.totals[token] += sums[entry.column];
        entry.value = static_cast<float>(std::exchange(sums[entry.column], 0));
      }
      found.counts[token] = std::ssize(places[token]);
      const int64_t room = kLeastPairsOfToken + found.counts[token] * kMostPairs / std::ssize(text);
      std::stable_sort(row.begin(), row.end(), [](Entry a, Entry b) { return a.value > b.value; });
      found.pairs[token].assign(row.begin(), row.begin() + std::min(room, std::ssize(row)));
    }
  }
  return found;
}

Matrix uniform_matrix(int64_t rows, int64_t cols, float range, const Stream& stream) {
  Matrix matrix(rows, cols);
#pragma omp parallel for
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; ++c) matrix.row(r)[c] = range * (stream.uniform(0, r, c) - 0.5f);
  }
  return matrix;
}

// max(0, log p(j | i) / p(j)), with p(j) ∝ total^0.75 so that rare neighbours count for less (Levy, Goldberg
// and Dagan, 2015).
Sparse positive_pmi(Sparse pairs, const std::vector<double>& totals) {
  std::vector<double> smoothed = totals;
  for (double& total : smoothed) total = std::pow(total, 0.75);
  const double all = std::accumulate(smoothed.begin(), smoothed.end(), 0.0);
  for (size_t i = 0; i < pairs.size(); ++i) {
    for (Entry& entry : pairs[i])
      entry.value = static_cast<float>(std::log(entry.value / totals[i] * all / smoothed[entry.column]));
    std::erase_if(pairs[i], [](Entry entry) { return entry.value <= 0; });
  }
  return pairs;
}

Sparse transposed(const Sparse& matrix) {
  Sparse result(matrix.size());
  for (Token i = 0; i < std::ssize(matrix); ++i) {
    for (const Entry entry : matrix[i]) result[entry.column].push_back({i, entry.value});
  }
  return result;
}

Matrix product(const Sparse& a, const Matrix& b) {
  Matrix result(b.rows, b.cols);
#pragma omp parallel for schedule(dynamic, 16)
  for (int64_t i = 0; i < b.rows; ++i) {
    for (const Entry entry : a[i]) add_scaled(result.row(i), entry.value, b.row(entry.column));
  }
  return result;
}

// U·Σ^½ of a truncated SVD, by subspace iteration from a random start (Halko, Martinsson and Tropp, 2011).
Matrix factorise(const Sparse& matrix, int width, uint64_t seed) {
  constexpr int kSpareColumns = 16, kRounds = 3;
  const auto on_axes = [](const Matrix& x, int64_t count, double power) {
    return dot_products(x.view(), principal_axes(x, count, power).view());
  };
  const Sparse transpose = transposed(matrix);
  const int64_t columns = std::min<int64_t>(width + kSpareColumns, std::ssize(matrix));
  Matrix left = uniform_matrix(std::ssize(matrix), columns, 1,
                               random_stream(seed, Purpose::kEmbeddings, 0, kFirstVectors));
  for (int round = 0; round < kRounds; ++round) {
    if (round > 0) left = on_axes(left, columns, -1);
    left = product(matrix, on_axes(product(transpose, left), columns, -1));
  }
  return on_axes(left, width, -0.5);
}

// Minimises Σ f(X[i, j])·(w_i·c_j + b_i + b'_j - log X[i, j])², with f(x) = min(1, (x / 10)^0.75), and
// returns w + c (Pennington, Socher and Manning, 2014). AdaGrad keeps one sum for each vector.
class Glove {
 public:
  Glove(const Sparse& pairs, int width, uint64_t seed)
      : words_(std::ssize(pairs), width, random_stream(seed, Purpose::kEmbeddings, 0, kFirstVectors)),
        contexts_(std::ssize(pairs), width, random_stream(seed, Purpose::kEmbeddings, 1, kFirstVectors)) {
    const Stream order = random_stream(seed, Purpose::kEmbeddings, 0, kPairOrder);
    std::vector<double> weights(pairs.size()), sums(pairs.size());
    for (Token i = 0; i < std::ssize(pairs); ++i) {
      for (const auto [j, count] : pairs[i]) {
        std::vector<Pair>& block = blocks_[i % kParts][j % kParts];
        block.push_back({i, j, std::log(count), std::min(1.0f, std::pow(count / kFullCount, 0.75f))});
        weights[i] += block.back().weight;
        sums[i] += block.back().weight * block.back().log_count;
        std::swap(block.back(), block[order.below(static_cast<int>(block.size()), i, j)]);
      }
    }
    // The biases start at the rows' means, which the vectors would otherwise spend their first passes on.
    const double mean =
        std::accumulate(sums.begin(), sums.end(), 0.0) / std::accumulate(weights.begin(), weights.end(), 0.0);
    for (size_t i = 0; i < pairs.size(); ++i) {
      if (weights[i] > 0) words_.states[i].bias = static_cast<float>(sums[i] / weights[i] - mean / 2);
    }
    contexts_.states = words_.states;
  }

  // The blocks of one diagonal share no vector, so threads cannot change the result.
  Matrix fit() && {
    for (int diagonal = 0; diagonal < kPasses * kParts; ++diagonal) {
#pragma omp parallel for schedule(dynamic)
      for (int part = 0; part < kParts; ++part) {
        std::vector<float> word_before(words_.vectors.cols);
        for (const Pair& pair : blocks_[part][(part + diagonal) % kParts]) descend(pair, word_before);
      }
    }
    add_scaled(words_.vectors.values, 1, contexts_.vectors.values);
    return std::move(words_.vectors);
  }

 private:
  static constexpr int kParts = 16, kPasses = 25;
  static constexpr float kFullCount = 10, kRate = 0.05f, kLargestError = 10;

  struct Pair {
    Token word, context;
    float log_count, weight;
  };

  struct Side {
    Side(int64_t rows, int width, const Stream& stream)
        : vectors(uniform_matrix(rows, width, 1.0f / static_cast<float>(width), stream)), states(rows) {}

    // The gradient is `error` for the bias, and error·other for the vector.
    void descend(Token token, float error, std::span<const float> other) {
      State& state = states[token];
      state.vector_squares += error * error * dot(other, other) / static_cast<float>(other.size());
      state.bias_squares += error * error;
      add_scaled(vectors.row(token), -kRate * error / std::sqrt(state.vector_squares), other);
      state.bias -= kRate * error / std::sqrt(state.bias_squares);
    }

    struct State {
      float bias = 0, bias_squares = 1, vector_squares = 1;
    };
    Matrix vectors;
    std::vector<State> states;
  };

  void descend(const Pair& pair, std::vector<float>& word_before) {
    const std::span<const float> context = contexts_.vectors.row(pair.context);
    std::ranges::copy(words_.vectors.row(pair.word), word_before.begin());
    const float fitted =
        dot(word_before, context) + words_.states[pair.word].bias + contexts_.states[pair.context].bias;
    const float error = pair.weight * std::clamp(fitted - pair.log_count, -kLargestError, kLargestError);
    words_.descend(pair.word, error, context);
    contexts_.descend(pair.context, error, word_before);
  }

  Side words_, contexts_;
  std::vector<Pair> blocks_[kParts][kParts];
};

}  // namespace

LearnedVectors learn_vectors(const Corpus& corpus, int vocabulary, const EmbeddingOptions& options,
                             uint64_t seed) {
  Cooccurrences found = count_pairs(sample_of(corpus, seed), vocabulary);
  Matrix vectors = options.learner == "glove"
                       ? Glove(found.pairs, options.width, seed).fit()
                       : factorise(positive_pmi(std::move(found.pairs), found.totals), options.width, seed);
  for (Token token = 0; token < vocabulary; ++token) {
    if (found.counts[token] == 0) std::ranges::fill(vectors.row(token), 0.0f);
  }
  return {std::move(vectors), std::move(found.counts)};
}

}  // namespace dlm
