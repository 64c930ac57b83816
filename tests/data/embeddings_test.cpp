#include <omp.h>

#include <cmath>

#include "data/embeddings/embeddings.h"
#include "engine/random.h"
#include "tests/catch.h"

namespace dlm {
namespace {

constexpr int kClasses = 5, kMembers = 8, kVocabulary = kClasses * kMembers + 1;

// The classes mostly follow each other in a ring, four tokens at a time, and each is spoken by any of its
// members. The last token never occurs.
class RingCorpus : public Corpus {
 public:
  explicit RingCorpus(int64_t rows, int length = 20) : rows_(rows), length_(length) {}
  int64_t size() const override { return rows_; }
  RowShape shape(int64_t /*row*/) const override { return {1, length_ - 1}; }
  Example at(int64_t row) const override {
    const Stream stream = random_stream(0, Purpose::kCheck);
    Example example{shape(row), {}};
    for (int i = 0; i < length_; ++i) {
      const uint32_t word = stream.word(static_cast<uint32_t>(row), 0, i);
      const int64_t spoken = word % 4 == 0 ? word >> 16 : row + i / 4;
      example.tokens.push_back(static_cast<Token>(spoken % kClasses * kMembers + word / 4 % kMembers));
    }
    return example;
  }

 private:
  int64_t rows_;
  int length_;
};

Matrix random_matrix(int64_t rows, int64_t cols) {
  Matrix x(rows, cols);
  for (size_t i = 0; i < x.values.size(); ++i)
    x.values[i] = static_cast<float>(random_stream(1, Purpose::kCheck).normal(0, 0, i));
  return x;
}

}  // namespace

TEST_CASE("principal axes whiten a matrix up to its rank, and are zero beyond") {
  for (const auto& [rows, cols] : {std::pair{200, 37}, {9, 1}, {5, 2}, {3, 8}}) {
    const Matrix x = random_matrix(rows, cols);
    const Matrix columns = dot_products(principal_axes(x, cols + 1, -1).view(), x.view());
    for (int i = 0; i < std::min(rows, cols); ++i) {
      for (int j = 0; j <= i; ++j) CHECK(std::abs(dot(columns.row(i), columns.row(j)) - (i == j)) < 1e-4);
    }
    CHECK(dot(columns.row(cols), columns.row(cols)) == 0);
  }
  CHECK(principal_axes(Matrix(4, 3), 3, -1).values == std::vector<float>(9));
  CHECK(principal_axes(Matrix(3, 3, {1, 0, 0, 0, 3, 0, 0, 0, 2}), 2, 1).values ==
        std::vector<float>{0, 3, 0, 0, 0, 2});
}

TEST_CASE("each learner finds the classes of a corpus, with the same bits on any threads") {
  const int threads = omp_get_max_threads();
  for (const char* learner : {"ppmi", "glove"}) {
    CAPTURE(learner);
    const auto learn = [&](int count) {
      omp_set_num_threads(count);
      return learn_vectors(RingCorpus(4000), kVocabulary, {.width = 6, .learner = learner}, 0).vectors;
    };
    const Matrix vectors = learn(1);
    CHECK(learn(3).values == vectors.values);
    CHECK(dot(vectors.row(kVocabulary - 1), vectors.row(kVocabulary - 1)) == 0);
    EmbeddingTable table{6, vectors.values};
    for (Token token = 0; token < kVocabulary - 1; ++token) table.tokens.push_back(token);
    for (const Token token : table.tokens) {
      for (const Neighbour& found : neighbours_of(table, token, kMembers - 1))
        CHECK(found.token / kMembers == token / kMembers);
    }
  }
  omp_set_num_threads(threads);
}

TEST_CASE("a learner reads a bounded part of a huge corpus") {
  const LearnedVectors learned =
      learn_vectors(RingCorpus(int64_t{1} << 30, 1000), kVocabulary, {.width = 4}, 0);
  CHECK(learned.counts[0] > 100'000);
  CHECK(learned.counts[0] < 300'000);
}

}  // namespace dlm
