#include "train/run/checkpoint.h"

#include <fmt/format.h>

namespace dlm {
namespace {

std::vector<Section> optimizer_sections(const Optimizer& optimizer) {
  return {{kFirstMoments, optimizer.first()},
          {kSecondMoments, optimizer.second()},
          {kAverage, optimizer.average()}};
}

}  // namespace

void save_weights(const std::string& path, const Parameters& parameters, const Tensor& flat, int64_t step,
                  Facts ties) {
  ties["step"] = concat(step);
  save_sections(path, parameters, {{"", flat}}, ties);
}

void save_checkpoint(const std::string& path, const Trainer& trainer, const Progress& progress, Facts ties) {
  const Parameters& parameters = trainer.model().parameters();
  std::vector<Section> sections = optimizer_sections(trainer.optimizer());
  sections.push_back({"", parameters.values()});
  ties["step"] = concat(progress.step);
  ties["best_validation"] = fmt::format("{}", progress.best_validation);
  save_sections(path, parameters, sections, ties);
}

Progress load_checkpoint(const std::string& path, Trainer& trainer) {
  Facts metadata = load_sections(path, trainer.model().parameters(), optimizer_sections(trainer.optimizer()));
  metadata.emplace("best_validation", "inf");
  return {step_in(metadata), std::strtod(metadata.at("best_validation").c_str(), nullptr)};
}

}  // namespace dlm
