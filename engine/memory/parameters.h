#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/random.h"
#include "engine/tensor.h"

namespace dlm {

// Parameters that share a learning rate, a weight decay and a gradient norm.
enum class Group {
  kMatrices,  // the network's weights: decayed, and kept in the compute type too
  kVectors,   // its gains and biases
  kTable,     // the diffusion's token table
  kSchedule,
};
constexpr int kGroupCount = 4;

// Starting values: `centre` ± `spread`, uniformly, or the listed `values`; and on top of those, `additions`.
struct Init {
  float centre = 0, spread = 0;
  std::vector<float> values;
  std::vector<std::pair<int64_t, float>> additions;  // to single elements, by their place
};

// A model's parameters in one flat fp32 buffer, ordered by group. Gradients and optimiser state are further
// buffers of the same layout.
class Parameters {
 public:
  struct Entry {
    std::string name;
    int64_t rows, cols;
    Group group;
    Init init;
    int64_t offset = 0;
    Tensor tensor;
    bool in_block = false;     // of a network's repeated layers, whose matrices only products read
    bool by_position = false;  // it has a row for each position, so its rows follow the context

    bool is_block_matrix() const { return in_block && group == Group::kMatrices; }
  };
  struct Span {
    int64_t first = 0, count = 0;
  };

  // The returned tensor is empty until `allocate`, and stays at its address.
  const Tensor& declare(std::string name, int64_t rows, int64_t cols, Group group, Init init);
  // The same for a matrix that is `by_position`.
  const Tensor& declare_positions(std::string name, int64_t rows, int64_t cols, Init init);
  // Whatever `declare_them` declares is `in_block`.
  void declare_blocks(const std::function<void()>& declare_them);

  void allocate(Device& device, DType compute, bool with_gradients);
  // Instead of `allocate`, for a model that never trains: there are no flat buffers, and a matrix is held in
  // the compute type alone. If `pack` returns a copy of a matrix that is set, products take that, and a
  // block's matrix keeps nothing else.
  using Pack = Tensor (*)(Device&, std::span<const float> values, int64_t cols);
  void allocate_frozen(Device& device, DType compute, Pack pack = nullptr);
  // Instead of `allocate`: stands on buffers that another owns.
  void share(const Tensor& values, const Tensor& rounded);
  void initialise(uint64_t seed);
  // What that gives one of the entries.
  std::vector<float> initial_values(const Entry& entry, uint64_t seed) const;

  const std::deque<Entry>& entries() const { return entries_; }
  int64_t count() const;
  Span span(Group group) const { return spans_[static_cast<int>(group)]; }
  DType compute_type() const { return compute_; }

  const Tensor& values() const { return values_; }
  const Tensor& gradients() const { return gradients_; }
  // The bf16 copy of the matrices, which whoever changes `values` must refresh. Absent in fp32.
  const Tensor& rounded() const { return rounded_; }

  // One parameter's part of any buffer with this layout.
  static Tensor part(const Tensor& flat, const Entry& entry) {
    return flat.reshaped(entry.rows, entry.cols, entry.offset);
  }
  void set(const Entry& entry, std::span<const float> values);

  // Starts the gradients again at zero. The matrices' memory is left as it is, for their first contribution
  // to overwrite, so `settle_gradients` must come before any of it is read.
  void forget_gradients() const;
  void settle_gradients(Span span) const;

  // Lets gradients be sent while the backward pass goes on. A network that announces a run of neighbouring
  // parameters must do so before each use. `listener` then hears when the pass is back at the first of these.
  void announce_use(const Tensor& first, const Tensor& last) const;
  void on_gradient_complete(std::function<void(Span)> listener) { listener_ = std::move(listener); }

 private:
  int64_t lay_out();

  std::deque<Entry> entries_;
  Span spans_[kGroupCount];
  Device* device_ = nullptr;
  DType compute_ = DType::kF32;
  Pack pack_ = nullptr;
  Tensor values_, gradients_, rounded_;
  std::function<void(Span)> listener_;
  mutable std::map<int64_t, int> open_uses_;  // by the offset of their first parameter
};

}  // namespace dlm
