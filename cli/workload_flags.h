#pragma once

#include "cli/flags.h"
#include "cli/terminal.h"
#include "train/tools/workload.h"

namespace dlm {

// The flags that change a recipe or a run, and choose its rows, for the commands that time it.
struct WorkloadFlags {
  std::string shape;
  std::vector<std::string> assignments;
  DataFlags data;

  void declare(Flags& flags, const std::string& shape_help) {
    flags.add("--shape", shape, shape_help);
    data.declare(flags, "A recipe or run: take the rows from these files");
    flags.add_repeated("--set", assignments, "A recipe or run: key=value, over its own");
  }

  Recipe applied_to(Recipe recipe) const {
    for (const std::string& assignment : assignments) recipe.set(assignment);
    data.apply(recipe.data);
    return recipe;
  }

  // `run` is the one that the recipe came from, if any.
  Workload rows_for(const Recipe& recipe, const RunFolder* run, bool trains) const {
    const bool has_data = run != nullptr || !recipe.data.files.empty();
    if (!shape.empty() && data.any()) throw InputError("give --shape, for random rows, or --data, not both");
    if (trains) expect_step_within_limits(recipe.train);
    Workload workload = !shape.empty() || !has_data ? random_workload(recipe, Sizes(shape), run)
                        : run != nullptr            ? run_workload(*run, recipe, print_notice)
                                                    : data_workload(recipe, print_notice);
    expect_effect(workload.recipe, {.trains = true, .reads_data = true});
    return workload;
  }
};

}  // namespace dlm
