#include "data/model_weights.h"

#include <cmath>
#include <cstring>

#include "data/bounded_json.h"
#include "data/tokenizer/hub.h"
#include "engine/view.h"

namespace dlm {
namespace {

constexpr const char* kWholeFile = "model.safetensors";

float from_f16(uint16_t half) {
  const int exponent = (half >> 10) & 31, fraction = half & 1023;
  const float size = exponent == 31
                         ? INFINITY
                         : std::ldexp(static_cast<float>(exponent > 0 ? 1024 + fraction : fraction),
                                      std::max(exponent, 1) - 25);
  return half >> 15 ? -size : size;
}

}  // namespace

std::vector<float> numbers_of(const StoredTensor& tensor, int64_t count, const std::string& path) {
  constexpr float kLargestValue = 1e9;  // so that sums of squares stay finite
  const auto refuse = [&](const std::string& cause) {
    return InputError(concat(path, ": tensor ", tensor.name.substr(0, 200), ": ", cause));
  };
  const bool is_narrow = tensor.dtype != "F32", is_bf16 = tensor.dtype == "BF16";
  if (is_narrow && !is_bf16 && tensor.dtype != "F16") throw refuse(tensor.dtype + " is not F32, F16 or BF16");
  std::vector<float> values(count);
  if (!is_narrow) std::memcpy(values.data(), tensor.bytes.data(), values.size() * sizeof(float));
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_narrow) {
      uint16_t half = 0;
      std::memcpy(&half, &tensor.bytes[i * sizeof half], sizeof half);
      values[i] = is_bf16 ? from_bf16(half) : from_f16(half);
    }
    if (!(std::abs(values[i]) <= kLargestValue))
      throw refuse(
          concat("row ", i / tensor.shape.back(), " holds a number that is too large or not finite"));
  }
  return values;
}

nlohmann::json read_model_json(const std::string& path) {
  return read_json_object(path, {.mebibytes = 64, .nesting = 8, .values = 4'000'000});
}

ModelWeights::ModelWeights(std::string model) : model_(std::move(model)) {
  try {
    path_ = find(kWholeFile);
  } catch (const InputError& unsharded) {
    try {
      path_ = find("model.safetensors.index.json");
    } catch (const InputError&) {
      throw InputError(unsharded);
    }
    const nlohmann::json parts = read_model_json(path_)["weight_map"];
    for (const auto& part : parts.items())
      file_of_[part.key()] = part.value().is_string() ? part.value().get<std::string>() : "";
    return;
  }
  for (const StoredTensor& tensor : open(path_).tensors()) file_of_[tensor.name] = kWholeFile;
}

std::vector<std::string> ModelWeights::names() const {
  std::vector<std::string> names;
  names.reserve(file_of_.size());
  for (const auto& [name, file] : file_of_) names.push_back(name);
  return names;
}

std::string ModelWeights::path_of(const std::string& name) const {
  if (!file_of_.contains(name)) throw InputError(concat(path_, ": has no tensor ", name));
  if (!tokenizer::is_name_part(file_of_.at(name)))
    throw InputError(concat(path_, ": ", name.substr(0, 200), " must map to a file beside it"));
  return find(file_of_.at(name));
}

const StoredTensor& ModelWeights::at(const std::string& name) const { return open(path_of(name)).at(name); }

std::string ModelWeights::find(const std::string& file) const {
  if (paths_.contains(file)) return paths_.at(file);
  const std::string path = tokenizer::locate(model_, file);
  if (!is_file(path)) throw InputError(concat(model_, ": has no ", file));
  return paths_[file] = path;
}

const Safetensors& ModelWeights::open(const std::string& path) const {
  return files_.try_emplace(path, path).first->second;
}

}  // namespace dlm
