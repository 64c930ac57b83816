#include <fmt/format.h>

#include "cli/workload_flags.h"
#include "data/io/files.h"
#include "data/io/json_line.h"
#include "train/tuning/table.h"
#include "train/tuning/tuner.h"

namespace dlm {
namespace {

constexpr FileKind kTable{"a tuning table", is_table};
const bool is_no_data = add_output_kind(kTable);

class TuneCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("recipe", recipe_, "A recipe, or a run's folder", Flags::kRequired);
    flags.add("--out", out_, "Write the table to this file, for --tuning", Flags::kRequired);
    workload_flags_.declare(flags, "Sizes of random rows: prompt, target and vocabulary");
    flags.add("--json", json_, "Print one JSON object for each site");
    device_flags_.declare(flags);
  }

  int run() override {
    return Trials::run([this](Trials& trials) { return tune_with(trials); }, print_notice);
  }

 private:
  int tune_with(Trials& trials) const {
    const OutputFile out("--out", out_, kTable);
    const DeviceChoice choice = device_flags_.choice();
    if (const std::unique_ptr<Device> shapes = choice.open("auto", true); !shapes->tuning)
      throw InputError(
          concat("dlm tune is for GPUs: ", shapes->identity(), " has no variants to choose from"));
    const bool is_run = is_folder(recipe_);
    const RunFolder run(recipe_);
    const Workload workload =
        workload_flags_.rows_for(workload_flags_.applied_to(is_run ? run.recipe() : Recipe::load(recipe_)),
                                 is_run ? &run : nullptr, true);
    const std::unique_ptr<Device> device = choice.open(workload.recipe.train.precision);
    print_notice(one_line(concat("timing a micro-batch of ", workload.summary, " on ", device->identity())));
    const std::vector<TunedSite> sites = tune_training(*device, workload, trials, print_notice);
    out.write(table_text(*device));
    if (!json_)
      print_result(fmt::format("{:48} {:>7} {:>10} {:>10}", "site", "variant", "default ms", "tuned ms"));
    for (const auto& [site, variant, seconds, tuned_seconds] : sites) {
      print_result(json_ ? JsonLine()
                               .text("site", site)
                               .integer("variant", variant)
                               .number("seconds", seconds)
                               .number("tuned_seconds", tuned_seconds)
                               .str()
                         : fmt::format("{:48} {:7} {:10.3f} {:10.3f}", site, variant, seconds * 1e3,
                                       tuned_seconds * 1e3));
    }
    return 0;
  }

  std::string recipe_, out_;
  bool json_ = false;
  WorkloadFlags workload_flags_;
  DeviceFlags device_flags_;
};

const bool registered = add_command<TuneCommand>(
    {"tune", "Time the variants of a GPU's kernels, and write a table of the fastest",
     "dlm tune clock-openwebtext --out h100.json"});

}  // namespace
}  // namespace dlm
