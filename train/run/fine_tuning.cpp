#include "train/run/fine_tuning.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "models/additions/next_token_start.h"
#include "train/recipe/resolve.h"

namespace dlm {
namespace {

// Learned positions follow the context: a shorter one drops rows, and a longer one adds fresh ones.
bool fits(const StoredTensor& stored, const Parameters::Entry& entry) {
  return stored.dtype == "F32" && stored.shape.size() == 2 && stored.shape[1] == entry.cols &&
         (stored.shape[0] == entry.rows || entry.by_position);
}

bool is_in_every_decoder(const Parameters::Entry& entry) {
  return entry.in_block || is_listed({"embedding.weight", "sides.", "final_norm.", "head."}, entry.name);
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
    if (!unused.contains(entry.name) && converts(recipe) && !is_in_every_decoder(entry)) continue;
    if (!unused.contains(entry.name)) throw refuse(entry.name, "is missing");
    const StoredTensor& stored = *unused.extract(entry.name).mapped();
    if (!fits(stored, entry)) {
      throw refuse(entry.name, fmt::format("is {} [{}], not F32 [{}, {}]", stored.dtype,
                                           fmt::join(stored.shape, ", "), entry.rows, entry.cols));
    }
    read(entry, [](auto) {});  // so that a bad number is refused before anything is written
  }
  if (!unused.empty()) throw refuse(unused.begin()->first, "has no place");
}

int64_t Parent::read(const Parameters::Entry& entry, const TakeValues& take) const {
  if (published_) return published_->read(entry, take);
  if (std::ranges::count(weights_->tensors(), entry.name, &StoredTensor::name) == 0) return 0;
  const StoredTensor& stored = weights_->at(entry.name);
  const int64_t count = std::min(stored.shape[0], entry.rows) * entry.cols;
  read_numbers(stored, 0, count, folder_.averaged_weights(), take);
  return count;
}

void Parent::start(const Parameters& parameters, const Parameters::Entry& entry, const Recipe& recipe,
                   const Corpus& corpus, const TakeValues& take) const {
  const int64_t given = read(entry, take);
  if (given == entry.rows * entry.cols) return;
  const auto embeddings = [&] {
    const auto& input =
        *std::ranges::find(parameters.entries(), "embedding.weight", &Parameters::Entry::name);
    std::vector<float> values;
    values.reserve(input.rows * input.cols);
    read(input, appending_to(values));
    return Matrix(input.rows, input.cols, std::move(values));
  };
  std::vector<float> fresh;
  if (converts(recipe)) fresh = start_from_embeddings(entry, corpus, embeddings);
  if (fresh.empty()) fresh = parameters.initial_values(entry, recipe.train.seed);
  take(std::span(fresh).subspan(given));
}

}  // namespace dlm
