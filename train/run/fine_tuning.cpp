#include "train/run/fine_tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "models/additions/next_token_start.h"
#include "train/recipe/resolve.h"

namespace dlm {
namespace {

// Learned positions follow the context: a shorter one drops rows, and a longer one adds fresh ones.
bool fits(const StoredTensor& stored, const Parameters::Entry& entry) {
  return stored.dtype == "F32" && stored.shape.size() == 2 && stored.shape[1] == entry.cols &&
         (stored.shape[0] == entry.rows || entry.by_position);
}

}  // namespace

Parent::Parent(const std::string& name) : folder_(name) {
  recipe_ = folder_.holds_run() ? folder_.recipe() : published_.emplace(name).recipe();
  if (!published_) weights_.emplace(folder_.weights("ema")).check_seal();
}

void Parent::expect_fit(const Recipe& recipe, const Parameters& parameters) const {
  if (published_) return published_->expect_fit(parameters);
  const auto refuse = [&](const std::string& name, const std::string& fault) {
    const auto causes = differences(recipe, recipe_, kShapesTensors);
    return InputError(fmt::format("--init {}: another network: tensor {} {}{}{}", folder_.path(),
                                  name.substr(0, 200), fault, causes.empty() ? "" : "; its ",
                                  fmt::join(causes, "; its ")));
  };
  std::map<std::string, const StoredTensor*> unused;
  for (const StoredTensor& tensor : weights_->tensors()) unused[tensor.name] = &tensor;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (!unused.contains(entry.name) && converts(recipe)) continue;
    if (!unused.contains(entry.name)) throw refuse(entry.name, "is missing");
    const StoredTensor& stored = *unused.extract(entry.name).mapped();
    if (!fits(stored, entry)) {
      throw refuse(entry.name, fmt::format("is {} [{}], not F32 [{}, {}]", stored.dtype,
                                           fmt::join(stored.shape, ", "), entry.rows, entry.cols));
    }
  }
  if (!unused.empty()) throw refuse(unused.begin()->first, "has no place");
}

void Parent::start(Parameters& parameters, const Recipe& recipe, const Corpus& corpus) const {
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (published_) {
      if (const auto values = published_->values_of(entry); !values.empty()) parameters.set(entry, values);
    } else if (std::ranges::count(weights_->tensors(), entry.name, &StoredTensor::name) > 0) {
      std::vector<float> values = read<float>(Parameters::part(parameters.values(), entry));
      const std::span stored = weights_->at(entry.name).bytes;
      std::memcpy(values.data(), stored.data(), std::min(stored.size(), values.size() * sizeof(float)));
      parameters.set(entry, values);
    }
  }
  if (converts(recipe)) start_from_embeddings(parameters, corpus);
}

}  // namespace dlm
