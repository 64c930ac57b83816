#include "data/io/weights.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "data/io/safetensors.h"

namespace dlm {

void save_values(const std::string& path, const Parameters& parameters,
                 const std::vector<std::string>& prefixes, const ValuesOf& values_of, const Facts& metadata) {
  const auto& entries = parameters.entries();
  std::vector<StoredTensor> tensors;
  for (const std::string& prefix : prefixes) {
    for (const Parameters::Entry& entry : entries)
      tensors.push_back({prefix + entry.name, "F32", {entry.rows, entry.cols}});
  }
  write_sealed_safetensors(path, tensors, metadata, [&](size_t i, const TakeValues& take) {
    values_of(i / entries.size(), entries[i % entries.size()], take);
  });
}

void save_sections(const std::string& path, const Parameters& parameters,
                   const std::vector<Section>& sections, const Facts& metadata) {
  std::vector<std::string> prefixes(sections.size());
  std::ranges::transform(sections, prefixes.begin(), &Section::prefix);
  const auto download = [&](size_t section, const Parameters::Entry& entry, const TakeValues& take) {
    const Tensor all = Parameters::part(sections[section].flat, entry);
    for (int64_t first = 0; first < all.size(); first += kPieceValues)
      take(read<float>(all.reshaped(1, std::min(kPieceValues, all.size() - first), first)));
  };
  save_values(path, parameters, prefixes, download, metadata);
}

Facts load_sections(const std::string& path, Parameters& parameters, const std::vector<Section>& sections) {
  const Safetensors file(path);
  file.check_seal();
  if (!sections.empty() && !file.metadata().contains("crc32"))
    throw InputError(path + ": damaged: it has no checksum");
  const auto load = [&](const std::string& prefix, const Parameters::Entry& entry, const auto& use) {
    const StoredTensor& stored = file.at(prefix + entry.name);
    if (stored.dtype != "F32" || stored.shape != std::vector{entry.rows, entry.cols}) {
      throw InputError(fmt::format("{}: {} is {} [{}], but the recipe needs F32 [{}, {}]", path, stored.name,
                                   stored.dtype, fmt::join(stored.shape, ", "), entry.rows, entry.cols));
    }
    const size_t count = entry.rows * entry.cols;
    std::vector<float> copy(reinterpret_cast<uintptr_t>(stored.bytes.data()) % alignof(float) ? count : 0);
    if (!copy.empty()) std::memcpy(copy.data(), stored.bytes.data(), stored.bytes.size());
    use(std::span(copy.empty() ? reinterpret_cast<const float*>(stored.bytes.data()) : copy.data(), count));
    file.release(stored);
  };
  std::set<std::string> known;
  for (const Parameters::Entry& entry : parameters.entries()) {
    for (const Section& section : sections)
      load(section.prefix, entry, [&](auto values) { write(Parameters::part(section.flat, entry), values); });
    // Last, since with no average the weights stand in for it.
    load("", entry, [&](auto values) { parameters.set(entry, values); });
    known.insert(
        {entry.name, kFirstMoments + entry.name, kSecondMoments + entry.name, kAverage + entry.name});
  }
  for (const StoredTensor& tensor : file.tensors()) {
    if (!known.contains(tensor.name))
      throw InputError(
          concat(path, ": tensor ", tensor.name.substr(0, 200), " has no place in the recipe's network"));
  }
  return file.metadata();
}

void save_weights(const std::string& path, const Parameters& parameters) {
  save_sections(path, parameters, {{"", parameters.values()}}, {});
}

int64_t load_weights(const std::string& path, Parameters& parameters) {
  return step_in(load_sections(path, parameters, {}));
}

int64_t step_in(Facts metadata) { return std::max(0LL, std::atoll(metadata["step"].c_str())); }

}  // namespace dlm
