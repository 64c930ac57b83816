#pragma once

#include "engine/memory/parcel.h"

namespace dlm {

// Which table row each output row reads; -1 reads zeros. It is built on the host, with its inverse, so that
// the backward pass sums each table row's gradient in a fixed order and needs no atomics.
struct RowIndex {
  RowIndex() = default;
  RowIndex(Device& device, const std::vector<int32_t>& rows);
  // With no inverse it has no backward pass, and its tensors' shapes depend on N alone.
  RowIndex(Parcel& parcel, const std::vector<int32_t>& rows, bool with_inverse = true);
  // The same, from an index that the device made, and that is not checked.
  explicit RowIndex(Tensor made) : index(std::move(made)) {}

  Tensor index;    // [N, 1]
  Tensor readers;  // the output rows that read something, sorted by what they read, then by themselves
  Tensor runs;     // [R + 1, 1]: where each distinct table row's readers start, then the end of the last
  int32_t largest = -1, distinct = 0;
};

// Token embeddings. y has the type of `base`, or else the table's.
//   forward   y[n] = base[n] + table[index[n]]
//   backward  dtable[j] += Σ dy[n] over the n with index[n] = j,  dbase += dy
Tensor embedding(const Tensor& table, const RowIndex& rows, const Tensor& base = {});
// The same with no base, in a given type.
Tensor embedding(const Tensor& table, const RowIndex& rows, DType dtype);

// The same op, on activations: x[index[n]], and x[n] + others[index[n]].
inline Tensor take_rows(const Tensor& x, const RowIndex& rows) { return embedding(x, rows); }
inline Tensor add_rows(const Tensor& x, const Tensor& others, const RowIndex& rows) {
  return embedding(others, rows, x);
}

// The backward step of a table that another op reads by rows.
void add_to_rows(const Gradient& dtable, const RowIndex& rows, const Tensor& dy);

// target[index[n]] = x[n], for distinct indices and any type. It fills the KV cache, and has no backward.
void scatter_rows(const Tensor& x, const RowIndex& rows, const Tensor& target);
void expect_places_for(const Tensor& x, const RowIndex& rows, const Tensor& target);

struct EmbeddingForward {
  static constexpr const char* kName = "embedding";
  In table, index, base;
  Out y;
};

struct EmbeddingBackward {
  static constexpr const char* kName = "embedding_backward";
  In dy, index, readers, runs;
  InOut dtable;  // `add` is always set: rows that nothing read are left alone
};

struct ScatterRows {
  static constexpr const char* kName = "scatter_rows";
  In x, index;
  InOut target;
};

}  // namespace dlm
