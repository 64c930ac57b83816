#include "engine/memory/parameters.h"

#include <algorithm>

#include "engine/tape.h"

namespace dlm {
namespace {

constexpr size_t kLargeParameter = 1 << 18;  // worth filling on several threads

int64_t padded_size(const Parameters::Entry& entry) {
  return round_up(entry.rows * entry.cols, Arena::kAlignment / size_of(DType::kBf16));
}

DType type_of(const Parameters::Entry& entry, DType compute) {
  return entry.group == Group::kMatrices ? compute : DType::kF32;
}

}  // namespace

const Tensor& Parameters::declare(std::string name, int64_t rows, int64_t cols, Group group, Init init) {
  expect(device_ == nullptr, name, " is declared after the parameters were allocated");
  entries_.push_back({std::move(name), rows, cols, group, std::move(init)});
  return entries_.back().tensor;
}

const Tensor& Parameters::declare_positions(std::string name, int64_t rows, int64_t cols, Init init) {
  const Tensor& tensor = declare(std::move(name), rows, cols, Group::kMatrices, std::move(init));
  entries_.back().by_position = true;
  return tensor;
}

void Parameters::declare_blocks(const std::function<void()>& declare_them) {
  const size_t first = entries_.size();
  declare_them();
  for (size_t i = first; i < entries_.size(); ++i) entries_[i].in_block = true;
}

int64_t Parameters::lay_out() {
  int64_t total = 0;
  for (int group = 0; group < kGroupCount; ++group) {
    const int64_t first = total;
    for (Entry& entry : entries_) {
      if (entry.group != static_cast<Group>(group)) continue;
      entry.offset = total;
      total += padded_size(entry);
    }
    spans_[group] = {first, total - first};
  }
  return total;
}

void Parameters::allocate(Device& device, DType compute, bool with_gradients) {
  const Tensor values = zeros(device, 1, lay_out());
  share(values, compute == DType::kBf16 ? zeros(device, 1, span(Group::kMatrices).count, compute) : Tensor());
  if (!with_gradients) return;
  gradients_ = zeros(device, 1, values.cols());
  for (Entry& entry : entries_) entry.tensor.track_into(part(gradients_, entry));
}

void Parameters::allocate_frozen(Device& device, DType compute, Pack pack) {
  lay_out();
  device_ = &device;
  compute_ = compute;
  pack_ = device.shape_only() ? nullptr : pack;
  if (pack_ != nullptr) return;  // each then takes its memory when it is set
  int64_t bytes = 0;
  for (const Entry& entry : entries_) bytes += padded_size(entry) * size_of(type_of(entry, compute));
  device.arena().reserve(bytes);
  for (Entry& entry : entries_)
    entry.tensor = Tensor(device, entry.rows, entry.cols, type_of(entry, compute));
}

void Parameters::share(const Tensor& values, const Tensor& rounded) {
  expect_shape("parameters: values", values, 1, lay_out(), DType::kF32);
  device_ = &values.device();
  compute_ = rounded ? DType::kBf16 : DType::kF32;
  values_ = values;
  rounded_ = rounded;
  for (Entry& entry : entries_)
    entry.tensor = part(rounded && entry.group == Group::kMatrices ? rounded : values, entry);
}

std::vector<float> Parameters::initial_values(const Entry& entry, uint64_t seed) const {
  const Stream stream = random_stream(seed, Purpose::kInit);
  const auto is_it = [&](const Entry& other) { return &other == &entry; };
  const auto number = static_cast<uint32_t>(std::ranges::find_if(entries_, is_it) - entries_.begin());
  std::vector<float> values = entry.init.values;
  if (values.empty()) {
    values.resize(entry.rows * entry.cols);
#pragma omp parallel for if (values.size() > kLargeParameter)
    for (int64_t r = 0; r < entry.rows; ++r) {
      RandomBlock random{};
      for (int64_t c = 0; c < entry.cols; ++c) {
        if (c % 4 == 0) random = stream.block(number, r, c / 4);
        values[r * entry.cols + c] =
            entry.init.centre + entry.init.spread * (2 * to_uniform(random.word[c % 4]) - 1);
      }
    }
  }
  for (const auto& [place, amount] : entry.init.additions) values[place] += amount;
  return values;
}

void Parameters::initialise(uint64_t seed) {
  if (device_->shape_only()) return;
  for (const Entry& entry : entries_) set(entry, initial_values(entry, seed));
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Entry& entry : entries_) total += entry.rows * entry.cols;
  return total;
}

void Parameters::set(const Entry& entry, std::span<const float> values) {
  Tensor& tensor = std::ranges::find(entries_, entry.offset, &Entry::offset)->tensor;
  const bool is_matrix = entry.group == Group::kMatrices;
  const Tensor copy = pack_ != nullptr && is_matrix ? pack_(*device_, values, entry.cols) : Tensor();
  if (pack_ != nullptr) tensor = Tensor(*device_, entry.rows, entry.cols, type_of(entry, compute_));
  if (copy) tensor.set_for_products(copy);
  if (copy && entry.in_block) return tensor.drop_values();
  write(tensor, values);
  if (rounded_ && is_matrix) write(part(values_, entry), values);
}

void Parameters::forget_gradients() const {
  for (const Entry& entry : entries_) {
    if (entry.group != Group::kMatrices) continue;
    entry.tensor.gradient().forget();
    // A sum that overflowed has left NaN in the padding too.
    const int64_t size = entry.rows * entry.cols;
    fill_zero(gradients_.col_range(entry.offset + size, padded_size(entry) - size));
  }
  const int64_t matrices = span(Group::kMatrices).count;  // they come first
  fill_zero(gradients_.col_range(matrices, gradients_.cols() - matrices));
}

void Parameters::settle_gradients(Span span) const {
  for (const Entry& entry : entries_) {
    if (entry.offset >= span.first && entry.offset < span.first + span.count) entry.tensor.gradient().peek();
  }
}

void Parameters::announce_use(const Tensor& first, const Tensor& last) const {
  if (!listener_ || !Tape::wants(first)) return;
  int64_t begin = 0, end = 0;
  for (const Entry& entry : entries_) {
    if (&entry.tensor == &first) begin = entry.offset;
    if (&entry.tensor == &last) end = entry.offset + padded_size(entry);
  }
  ++open_uses_[begin];
  Tape::record([this, begin, end] {
    if (--open_uses_[begin] == 0) listener_({begin, end - begin});
  });
}

}  // namespace dlm
