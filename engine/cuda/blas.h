#pragma once

#include <memory>

#include "engine/cuda/cuda.h"

struct cublasContext;

namespace dlm {

// c = A·B, or c += A·B if c says so, where A is `a` or its transpose, and B likewise. Sums are fp32. Either
// all three are fp32, or from sm_80 on a and b are bf16.
struct Product {
  enum Epilogue {
    kNone,
    kBias,       // c = A·B + vector
    kGelu,       // c = gelu(A·B + vector). `before_gelu`, if present, gets the argument
    kGeluSlope,  // c = A·B·gelu'(before_gelu)
    kSums,       // vector = the sums along A's rows, besides c
  };

  In a;
  bool a_transposed;
  In b;
  bool b_transposed;
  Accum c;
  Epilogue epilogue = kNone;
  View vector, before_gelu;  // whole tensors, of c's type

  int64_t depth() const { return a_transposed ? a.rows : a.cols; }
  // Whether it is in bf16, and every row starts and ends at a multiple of 16 bytes.
  bool suits_algorithms() const;
  // Its name for tuning. The rows of a batch hardly ever recur, so they are rounded up to a power of two.
  std::string site() const;
};

// cuBLAS on a device's stream, with a workspace of its own so that its bits repeat from run to run. Kernels
// call it through the Matmul op.
class Blas {
 public:
  static constexpr int kRanks = 7;

  explicit Blas(Cuda& gpu);

  // By cuBLAS's own choice of algorithm, with no epilogue.
  void multiply(const Product& product);
  // By the algorithm that cuBLASLt ranks so for the product's site, counted from 0, or that the tuning has
  // stored. Does nothing and returns false if there is none, or if it cannot take this shape.
  bool try_multiply(const Product& product, int rank);

 private:
  Cuda& gpu_;
  std::shared_ptr<void> workspace_;
  std::shared_ptr<cublasContext> handle_;
};

}  // namespace dlm
