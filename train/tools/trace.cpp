#include "train/tools/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <map>

#include "data/io/safetensors.h"
#include "engine/memory/transfer.h"
#include "engine/op_description.h"
#include "engine/tape.h"
#include "engine/tools/op_watch.h"
#include "train/run/loaded_run.h"
#include "train/step/trainer.h"

namespace dlm {
namespace {

constexpr const char* kMark = "dlm_trace";

// Without the gaps between its rows.
std::vector<std::byte> download(Device& device, const View& view) {
  const int64_t row = view.cols * size_of(view.dtype), stride = view.stride * size_of(view.dtype);
  std::vector<std::byte> bytes((view.rows - 1) * stride + row);
  device.download(bytes.data(), view.data, std::ssize(bytes));
  for (int64_t r = 1; r < view.rows; ++r) std::memmove(&bytes[r * row], &bytes[r * stride], row);
  bytes.resize(view.bytes());
  return bytes;
}

// "blocks.0.qkv.weight" is part of "blocks.0.qkv".
std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

// An op with no parameter lies in the part of the model that holds both its neighbours, or else after the
// first.
std::string place_between(const std::string& before, const std::string& after) {
  const std::string part = parent_of(before);
  return after.starts_with(part + ".") ? part : before.empty() ? "input" : "after " + before;
}

class Tracer : public OpWatch {
 public:
  Tracer(Device& device, const Parameters& parameters, bool keeps_tensors, Trace& trace)
      : device_(device), parameters_(parameters), keeps_tensors_(keeps_tensors), trace_(trace) {
    for (const Parameters::Entry& entry : parameters.entries()) {
      add_name(entry.tensor, entry.name);
      add_name(gradient_of(entry), "grad." + entry.name);
    }
  }

  void on_op(Device& /*device*/, const char* name, const void* op, const Call& run) override {
    const OpDescription description = describe(device_, name, op);
    TracedOp& traced =
        trace_.ops.emplace_back(TracedOp{name, description.place, forward_ > 0, Tape::is_paused(), forward_});
    const char* second = traced.is_backward ? description.backward_equation : nullptr;
    traced.equation = second != nullptr ? second : description.equation;
    traced.source = std::filesystem::path(description.file).replace_extension(".h");
    for (const Operand& operand : description.reads) {
      traced.inputs.push_back(look_at(operand));
      // A head that shares the embedding's weight is still the head.
      const std::string parameter = flat_name(*operand.view);
      if (!parameter.empty() && (traced.place.empty() || parameter.starts_with(name)))
        traced.place = parent_of(parameter);
    }
    run();
    for (const auto* results : {&description.writes, &description.updates}) {
      for (const Operand& operand : *results) traced.outputs.push_back(look_at(operand));
    }
  }

  Call on_record(Call step) override {
    return [this, number = std::ssize(trace_.ops), step = std::move(step)] {
      forward_ = number;
      step();
    };
  }

  void finish() {
    place_the_rest();
    for (const Parameters::Entry& entry : parameters_.entries()) {
      trace_.parameters.emplace_back(look_at("value", entry.name, entry.tensor, true),
                                     look_at("gradient", "grad." + entry.name, gradient_of(entry), true));
    }
    if (keeps_tensors_) trace_.safetensors = safetensors_bytes(kept_, {{kMark, "1"}});
  }

 private:
  Tensor gradient_of(const Parameters::Entry& entry) const {
    return Parameters::part(parameters_.gradients(), entry);
  }

  void add_name(const View& view, const std::string& name) {
    const char* first = static_cast<const char*>(view.data);
    names_[first] = name;
    names_.try_emplace(first + view.bytes());
  }

  // Of the parameter or parameter's gradient that holds this view. Empty if none does.
  std::string flat_name(const View& view) const {
    const auto after = names_.upper_bound(static_cast<const char*>(view.data));
    return after == names_.begin() ? "" : std::prev(after)->second;
  }

  // Parameters and their gradients are kept once, at the end.
  TracedTensor look_at(const Operand& operand) {
    const std::string flat = flat_name(*operand.view), role = operand.name;
    const std::string own =
        fmt::format("{:04}.{}.{}", trace_.ops.size(), trace_.ops.back().op, role.substr(0, role.find("ᵀ")));
    return look_at(role, flat.empty() ? own : flat, *operand.view, flat.empty());
  }

  TracedTensor look_at(const std::string& role, const std::string& name, const View& view, bool is_kept) {
    constexpr const char* kStoredTypes[] = {"F32", "BF16", "F64", "I32", "I64"};
    std::vector<std::byte> bytes = download(device_, view);
    std::vector<double> values(view.size());
    decode<double>(bytes.data(), view.dtype, values);
    double squares = 0;
    for (const double value : values) squares += value * value;
    if (keeps_tensors_ && is_kept) {
      kept_.push_back({name,
                       kStoredTypes[static_cast<int>(view.dtype)],
                       {view.rows, view.cols},
                       buffers_.emplace_back(std::move(bytes))});
    }
    return {role, name, view.rows, view.cols, view.dtype, std::sqrt(squares / view.size())};
  }

  void place_the_rest() {
    std::vector<TracedOp>& ops = trace_.ops;
    const auto is_placed = [](const TracedOp& op) { return !op.is_backward && !op.place.empty(); };
    std::string before;
    for (auto op = ops.begin(); op != ops.end(); ++op) {
      if (op->is_backward) {
        op->place = ops[op->forward - 1].place;
      } else if (is_placed(*op)) {
        before = op->place;
      } else {
        const auto next = std::find_if(op, ops.end(), is_placed);
        op->place = place_between(before, next == ops.end() ? "" : next->place);
      }
    }
  }

  Device& device_;
  const Parameters& parameters_;
  bool keeps_tensors_;
  Trace& trace_;
  int64_t forward_ = 0;                       // the op whose backward step is running
  std::map<const char*, std::string> names_;  // by the address at which each begins
  std::vector<std::vector<std::byte>> buffers_;
  std::vector<StoredTensor> kept_;
};

}  // namespace

Trace trace_step(const Workload& workload, const DeviceChoice& choice, bool keeps_tensors) {
  const TrainConfig& config = workload.recipe.train;
  const std::unique_ptr<Device> device = choice.open(config.precision);
  const std::unique_ptr<Model> model = make_model(*device, workload.recipe.model, workload.text);
  Trace trace{device->description(), resolved_precision(config.precision, *device)};
  trace.step = load_for_training(*model, workload.recipe, workload.weights);

  const Step step = scheduled_step(config, *workload.rows, trace.step);
  std::vector<NumberedExample> examples;
  examples.reserve(config.batch);
  for (int32_t i = 0; i < config.batch; ++i)
    examples.push_back({workload.rows->at(scheduled_row(config, workload.rows->size(), trace.step, i)), i});
  const std::vector<std::string> terms = model->loss_terms();
  const Tensor totals = zeros(*device, 1, std::ssize(terms));
  Tracer tracer(*device, model->parameters(), keeps_tensors, trace);
  Tape tape;
  model->add_losses(examples, step, totals);
  tape.backward();
  tracer.finish();
  for (const double total : read<double>(totals))
    trace.losses.emplace_back(terms[trace.losses.size()], total);
  return trace;
}

bool holds_trace(std::string_view bytes) {
  try {
    return Safetensors("", {nullptr, bytes}).metadata().contains(kMark);
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace dlm
