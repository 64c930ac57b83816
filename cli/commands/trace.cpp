#include "train/tools/trace.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "cli/flags.h"
#include "cli/terminal.h"
#include "data/io/files.h"
#include "train/recipe/recipe.h"
#include "train/run/run.h"

namespace dlm {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kExamples = 2;
constexpr FileKind kTraceFile{"a saved trace", holds_trace};

Json json_of(const TracedTensor& tensor) {
  constexpr const char* kTypes[] = {"fp32", "bf16", "fp64", "int32", "int64"};
  return {{"role", tensor.role},
          {"tensor", tensor.name},
          {"shape", {tensor.rows, tensor.cols}},
          {"dtype", kTypes[static_cast<int>(tensor.dtype)]},
          {"rms", tensor.rms}};
}

void print_json(const Trace& trace) {
  int64_t number = 0;
  for (const TracedOp& op : trace.ops) {
    Json line = {{"number", ++number},
                 {"pass", op.is_backward ? "backward" : "forward"},
                 {"op", op.op},
                 {"place", op.place},
                 {"equation", op.equation},
                 {"source", op.source}};
    op.is_backward ? line["forward"] = op.forward : line["paused"] = op.is_paused;
    for (const TracedTensor& tensor : op.inputs) line["inputs"].push_back(json_of(tensor));
    line["outputs"] = Json::array();
    for (const TracedTensor& tensor : op.outputs) line["outputs"].push_back(json_of(tensor));
    print_result(line.dump());
  }
}

std::string listed(const std::vector<TracedTensor>& tensors, bool with_sizes) {
  std::vector<std::string> parts;
  for (const TracedTensor& tensor : tensors) {
    parts.push_back(fmt::format("{} {}×{}", tensor.role, tensor.rows, tensor.cols));
    if (with_sizes) parts.back() += fmt::format(" ({:.3g})", tensor.rms);
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

void print_ops(const Trace& trace, bool backward) {
  print_result(backward ? "\nbackward" : "\nforward");
  int64_t number = 0;
  for (const TracedOp& op : trace.ops) {
    ++number;
    if (op.is_backward != backward) continue;
    const std::string remark = backward ? concat(", for ", op.forward) : op.is_paused ? ", tape paused" : "";
    print_result(fmt::format("{:4}  {:36} {:26} {}\n      {}\n      {} → {}", number, op.place + remark,
                             op.op, op.source, op.equation, listed(op.inputs, false),
                             listed(op.outputs, true)));
  }
}

void print_text(const Trace& trace, const Workload& workload) {
  print_result(fmt::format("trace     step {} with a batch of {}, on {}\ndevice    {}; {}", trace.step + 1,
                           workload.recipe.train.batch, one_line(workload.summary), trace.device,
                           trace.precision));
  print_result("sizes     each result's root mean square is in parentheses");
  print_ops(trace, false);
  print_result("\nloss");
  for (const auto& [term, value] : trace.losses) print_result(fmt::format("      {:36} {:.6g}", term, value));
  print_ops(trace, true);
  print_result(fmt::format("\n{:42} {:12} {:>9} {:>9}", "parameters", "shape", "value", "gradient"));
  for (const auto& [value, gradient] : trace.parameters) {
    print_result(fmt::format("      {:36} {:12} {:9.3g} {:9.3g}", value.name,
                             concat(value.rows, "×", value.cols), value.rms, gradient.rms));
  }
}

class TraceCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("what", what_, "A recipe, or a run's folder", Flags::kRequired);
    data_flags_.declare(flags, "Take the examples from these files (default: the recipe's or the run's)");
    flags.add_repeated("--set", assignments_,
                       "key=value; train.batch is 2 and train.precision fp32 unless set");
    flags.add("--save", save_, "Write every tensor to this file, as safetensors");
    flags.add("--json", json_, "Print one JSON object for each op");
    device_flags_.declare(flags);
    porting_flags_.declare(flags);
  }

  int run() override {
    return porting_flags_.run([this] {
      std::optional<OutputFile> file;
      if (save_) file.emplace("--save", *save_, kTraceFile);
      const DeviceChoice device = device_flags_.choice();
      const Workload workload = is_folder(what_) ? of_run() : of_recipe(device);
      const Trace trace = trace_step(workload, device, file.has_value());
      if (file) file->write(trace.safetensors);
      json_ ? print_json(trace) : print_text(trace, workload);
      return 0;
    });
  }

 private:
  void apply(Recipe& recipe) const {
    recipe.train.batch = kExamples;
    recipe.train.precision = "fp32";
    for (const std::string& assignment : assignments_) recipe.set(assignment);
    data_flags_.apply(recipe);
    recipe.train.micro_batch = 0;
  }

  Workload of_recipe(const DeviceChoice& device) const {
    const RunOrigin origin{.recipe = what_, .change = [this](Recipe& recipe) { apply(recipe); }};
    return Run({.origin = origin, .device = device, .is_dry = true}, Ranks::alone(), print_notice).workload();
  }

  // Training goes on from the raw weights, which an exported run lacks.
  Workload of_run() const {
    const RunFolder folder(what_);
    Recipe recipe = folder.recipe();
    if (data_flags_.has_files()) recipe.data.valid.clear();
    apply(recipe);
    expect_effect(recipe, {.trains = true, .reads_data = true});
    expect_step_within_limits(recipe.train);
    Workload workload = run_workload(folder, recipe, print_notice);
    if (is_present(folder.checkpoint())) workload.weights = folder.weights("raw");
    return workload;
  }

  std::string what_;
  std::vector<std::string> assignments_;
  std::optional<std::string> save_;
  bool json_ = false;
  DataFlags data_flags_;
  DeviceFlags device_flags_;
  PortingFlags porting_flags_;
};

const bool registered = add_command<TraceCommand>(
    {"trace", "List every op of one small training step, with its tensors", "dlm trace clock-tiny"});

}  // namespace
}  // namespace dlm
