#pragma once

#include "ops/matmul/cpu_tile.h"
#include "ops/matmul/packed.h"

// Products with a weight from packed.h, which passes the rows of A once, from front to back. In bf16 an
// element is the same chain of sums as in cpu_tile.h. For 8 bits, each row of A is rounded to 16-bit integers
// with a scale of its own, and the sums are exact, so they do not even depend on the SIMD level.
namespace dlm::DLM_SIMD {

// A, as the words that multiply those of a packed weight.
class LeftWords {
 public:
  LeftWords(Cpu& cpu, const View& a, DType weight);

  // Writes (some of the rows)·panelᵀ to `c`.
  void multiply(int64_t first_row, int64_t rows, const void* panel, float* c, int64_t c_stride) const;

 private:
  Word* words_of(int64_t n) const { return words_.view().row<Word>(n); }
  void round_row(const Row& row, int64_t n) const;

  int64_t depth_;
  Tensor words_, scales_;
};

}  // namespace dlm::DLM_SIMD
