#pragma once

#include "engine/device.h"
#include "engine/ranks/ranks.h"
#include "train/recipe/recipe.h"
#include "train/tuning/table.h"

namespace dlm {

// What is worked out before a run starts.

// A device by name, opened as a recipe asks.
struct DeviceChoice {
  std::string name = "auto";
  int threads = 0;
  TableChoice tuning;
  bool stands_in = false;  // for a GPU

  // A laptop's build has no CUDA and must still plan for it, so the CPU then stands in.
  DeviceChoice for_planning() const;
  std::unique_ptr<Device> open(const std::string& precision, bool shape_only = false) const {
    std::unique_ptr<Device> device = open_device(name, {threads, shape_only, precision == "tf32"});
    apply_table(*device, tuning);
    return device;
  }
};

struct MemoryPlan {
  int64_t parameters = 0;
  int64_t state_bytes = 0;  // weights, gradients and the optimiser's buffers
  int64_t peak_bytes = 0;   // those and the activations

  // Smaller batches leave their gaps in other places, hence a little more.
  int64_t reserve_bytes() const { return peak_bytes + peak_bytes / 32; }
};

// Runs the steps that hold the run's largest micro-batches, and one validation, shapes only.
MemoryPlan plan_memory(const Recipe& recipe, const Dataset& dataset, const DeviceChoice& choice);

// The same for rows that fill the recipe's lengths, with no data.
MemoryPlan plan_full_rows(const Recipe& recipe, const DeviceChoice& choice);

// Throws, before any work, if a step is past the limits of a new run.
void expect_step_within_limits(const TrainConfig& config);
// Throws with the keys to lower if the device lacks the memory.
void reserve_memory(Device& device, const MemoryPlan& plan, const Recipe& recipe);

double mean_tokens(const Corpus& corpus);  // in a row

}  // namespace dlm
