#include "sample/method.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>

namespace dlm {
namespace {

std::map<std::string, Method>& registry() {
  static std::map<std::string, Method> records;
  return records;
}

}  // namespace

bool add_method(Method method) {
  const std::string name = method.name;
  expect(method.model != nullptr && !method.sampling.names.empty() && method.sampling.make != nullptr &&
             method.figures != nullptr,
         "the method ", name, " needs a model, samplers and figures");
  expect(registry().emplace(name, std::move(method)).second, "two methods are called ", name);
  return true;
}

const std::map<std::string, Method>& methods() { return registry(); }

const Method& method_named(const std::string& name) {
  if (!methods().contains(name)) throw InputError("no method is called " + name);
  return methods().at(name);
}

std::unique_ptr<Model> make_model(Device& device, const ModelConfig& config, const TextShape& text) {
  return method_named(config.method).model(device, config, text);
}

SampleConfig SampleConfig::resolved(const ModelConfig& model, bool conditional) const {
  SampleConfig chosen = *this;
  chosen.method = &method_named(model.method);
  const Method::Sampling& sampling = chosen.method->sampling;
  if (sampler != "auto" && std::ranges::count(sampling.names, sampler) == 0) {
    throw InputError(fmt::format("the sampler {} does not fit the method {}, which has {}", sampler,
                                 model.method, fmt::join(sampling.names, ", ")));
  }
  sampling.resolve(chosen, model, conditional);
  if (chosen.sampler == "auto") chosen.sampler = sampling.names.front();
  return chosen;
}

namespace {

// A row that is long enough to show three windows, and short enough to draw.
RowShape drawn_row(const Clock& clock, const TextShape& text) {
  const int prompt = std::min(4, text.context / 2);
  const int target = clock.kind() == Clock::kFull ? 20 : std::clamp(3 * clock.window(), 16, 64);
  return {.prompt = prompt, .target = std::min(target, clock.room(prompt))};
}

Figures::Attention mask_of(const Clock& clock, TrainingRows rows, const RowShape& row) {
  const bool predicts_next = rows == TrainingRows::kClean || rows == TrainingRows::kBothAndNextToken;
  Figures::Attention mask;
  if (rows != TrainingRows::kNoisy) {
    mask.prompt = row.prompt;
    mask.clean = predicts_next ? row.prompt + row.target - 1 : clock.clean_rows(row);
  }
  if (rows != TrainingRows::kClean) mask.noisy = clock.noisy_rows(row);
  const int count = mask.clean + mask.noisy;
  const Sequence sequence{0, count, 0, count, mask.clean, mask.prompt};
  for (int query = 0; query < count; ++query)
    mask.visible.push_back(visible_keys(clock.mask_rule(predicts_next), sequence, query));
  return mask;
}

Figures::Ladder ladder_of(const Clock& clock, int length) {
  const int steps = clock.delay(length - 1) + std::min(clock.window(), length);
  Figures::Ladder ladder;
  for (int step = 0; step <= steps; ++step) {
    std::vector<double>& times = ladder.times.emplace_back();
    for (int i = 0; i < length; ++i)
      times.push_back(std::round(1000 * clock.time(i, length, 1 - static_cast<double>(step) / steps)) / 1000);
  }
  return ladder;
}

}  // namespace

Figures figures_under(const Clock& clock, TrainingRows rows, const TextShape& text, std::string title) {
  const RowShape row = drawn_row(clock, text);
  return {std::move(title), mask_of(clock, rows, row), ladder_of(clock, row.target)};
}

}  // namespace dlm
