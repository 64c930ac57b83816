#pragma once

#include "ops/matmul/cpu_tile.h"
#include "ops/matmul/packed.h"

// Products with a weight from packed.h, which passes the rows of A once, from front to back. In bf16 an
// element is the same chain of sums as in cpu_tile.h. For 8 bits, each row of A is rounded to integers with a
// scale of its own, and the sums are exact.
namespace dlm::DLM_SIMD {

// A, as the words that multiply those of a packed weight.
class LeftWords {
 public:
  LeftWords(Cpu& cpu, const View& a, DType weight);

  // Writes (some of the rows)·panelᵀ to `c`.
  void multiply(int64_t first_row, int64_t rows, const void* panel, float* c, int64_t c_stride) const;

 private:
  struct Rounding {
    float scale;
    Word sum;        // of the row's integers
    int64_t excess;  // how many of its words hold one that is too large for a byte
  };

  Word* words_of(int64_t n) const { return words_.view().row<Word>(n); }
  Rounding round_row(const Row& row, Word* words) const;
  void finish_row(int64_t n, const Word* panel, float* c) const;

  int64_t depth_;
  Tensor words_;
  std::vector<Rounding> roundings_;  // for 8 bits
};

}  // namespace dlm::DLM_SIMD
