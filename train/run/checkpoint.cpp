#include "train/run/checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "data/io/safetensors.h"

namespace dlm {
namespace {

constexpr const char *kFirst = "adam.first.", *kSecond = "adam.second.", *kAverage = "ema.";

// A flat buffer, stored a parameter at a time under `prefix` and the parameter's name.
struct Section {
  std::string prefix;
  Tensor flat;
};

std::vector<Section> optimizer_sections(const Optimizer& optimizer) {
  return {{kFirst, optimizer.first()}, {kSecond, optimizer.second()}, {kAverage, optimizer.average()}};
}

void save(const std::string& path, const Parameters& parameters, const std::vector<Section>& sections,
          const Metadata& metadata) {
  int64_t largest = 0;
  for (const Parameters::Entry& entry : parameters.entries())
    largest = std::max(largest, entry.rows * entry.cols);
  std::vector<float> buffer(largest);
  std::vector<StoredTensor> tensors;
  std::map<std::string, Tensor> sources;
  for (const Section& section : sections) {
    for (const Parameters::Entry& entry : parameters.entries()) {
      tensors.push_back({section.prefix + entry.name,
                         "F32",
                         {entry.rows, entry.cols},
                         std::as_bytes(std::span(buffer).first(entry.rows * entry.cols))});
      sources[tensors.back().name] = Parameters::part(section.flat, entry);
    }
  }
  write_sealed_safetensors(path, tensors, metadata, [&](const StoredTensor& tensor) {
    std::ranges::copy(read<float>(sources.at(tensor.name)), buffer.begin());
  });
}

// A file whose checksum has been verified. Weights that another program wrote have none, and need none.
class StoredState {
 public:
  explicit StoredState(const std::string& path) : path_(path), file_(path) { file_.check_seal(); }

  std::string field(const std::string& key, const std::string& absent = "") const {
    const auto found = file_.metadata().find(key);
    return found == file_.metadata().end() ? absent : found->second;
  }
  int64_t step() const { return std::max(0LL, std::atoll(field("step").c_str())); }

  std::vector<float> values(const std::string& prefix, const Parameters::Entry& entry) const {
    const StoredTensor& stored = file_.at(prefix + entry.name);
    if (stored.dtype != "F32" || stored.shape != std::vector{entry.rows, entry.cols}) {
      throw InputError(fmt::format("{}: {} is {} [{}], but the recipe needs F32 [{}, {}]", path_, stored.name,
                                   stored.dtype, fmt::join(stored.shape, ", "), entry.rows, entry.cols));
    }
    std::vector<float> values(entry.rows * entry.cols);
    std::memcpy(values.data(), stored.bytes.data(), stored.bytes.size());
    return values;
  }

  void load_into(Parameters& parameters) const {
    for (const Parameters::Entry& entry : parameters.entries()) parameters.set(entry, values("", entry));
    std::set<std::string> known;
    for (const Parameters::Entry& entry : parameters.entries())
      known.insert({entry.name, kFirst + entry.name, kSecond + entry.name, kAverage + entry.name});
    for (const StoredTensor& tensor : file_.tensors()) {
      if (!known.contains(tensor.name))
        throw InputError(
            concat(path_, ": tensor ", tensor.name.substr(0, 200), " has no place in the recipe's network"));
    }
  }

 private:
  std::string path_;
  Safetensors file_;
};

}  // namespace

void save_weights(const std::string& path, const Parameters& parameters, const Tensor& flat, int64_t step,
                  Facts ties) {
  ties["step"] = concat(step);
  save(path, parameters, {{"", flat}}, ties);
}

int64_t load_weights(const std::string& path, Parameters& parameters) {
  const StoredState state(path);
  state.load_into(parameters);
  return state.step();
}

void save_checkpoint(const std::string& path, const Trainer& trainer, const Progress& progress, Facts ties) {
  const Parameters& parameters = trainer.model().parameters();
  std::vector<Section> sections = optimizer_sections(trainer.optimizer());
  sections.push_back({"", parameters.values()});
  ties["step"] = concat(progress.step);
  ties["best_validation"] = fmt::format("{}", progress.best_validation);
  save(path, parameters, sections, ties);
}

Progress load_checkpoint(const std::string& path, Trainer& trainer) {
  const StoredState state(path);
  if (state.field("crc32").empty()) throw InputError(path + ": damaged: it has no checksum");
  Parameters& parameters = trainer.model().parameters();
  for (const Section& section : optimizer_sections(trainer.optimizer())) {
    for (const Parameters::Entry& entry : parameters.entries())
      write<float>(Parameters::part(section.flat, entry), state.values(section.prefix, entry));
  }
  state.load_into(parameters);  // last, since with no average they stand in for it
  return {state.step(), std::strtod(state.field("best_validation", "inf").c_str(), nullptr)};
}

}  // namespace dlm
