#include "train/tools/profile.h"

#include <algorithm>

#include "train/run/checkpoint.h"
#include "train/run/loaded_run.h"

namespace dlm {
namespace {

constexpr int kSampledTokens = 64;
constexpr double kSecondsOfKernel = 0.2;

Profile start_profile(Device& device, const std::string& precision, const ProfileOptions& options) {
  Profile profile{device.description(), resolved_precision(precision, device)};
  if (options.peaks) profile.peaks = measure_peaks(device);
  return profile;
}

void name_parameters(MemoryLedger& memory, const Parameters& parameters) {
  for (const Parameters::Entry& entry : parameters.entries()) {
    for (const View* form : {&entry.tensor.view(), &entry.tensor.for_products()})
      memory.assign(form->data, "weights");
  }
  memory.assign(parameters.rounded().view().data, "weights in bf16");
  memory.assign(parameters.gradients().view().data, "gradients");
}

void add_memory(Profile& profile, MemoryLedger& memory, const Arena& arena) {
  const std::map<std::string, std::string> known_as{{"", "uploads and constants"},
                                                    {"scatter_rows: target", "KV cache"},
                                                    {"rope_into_cache: cache", "KV cache"},
                                                    {"fixed_add: sums", "gradient sum"}};
  int64_t gaps = profile.peak_bytes = arena.peak();
  for (const auto& [owner, bytes] : memory.at_peak()) {
    profile.memory.emplace_back(known_as.contains(owner) ? known_as.at(owner) : owner, bytes);
    gaps -= bytes;
  }
  if (gaps > 0) profile.memory.emplace_back("gaps between blocks", gaps);
  std::ranges::stable_sort(profile.memory, std::greater(), [](const auto& entry) { return entry.second; });
}

// `step(number)` returns its tokens. Step 0 warms up. The others run twice, since timing each op slows a
// step down: under the profiler, which is attached, and then without.
void time_steps(Profile& profile, Profiler& profiler, const ProfileOptions& options,
                const std::function<int64_t(int64_t)>& step) {
  Device& device = *profiler.device;
  step(0);
  profiler.forget_times();
  profiler.most_events = options.most_events;
  const double start = now();
  while (options.repeats > 0 ? profile.repeats < options.repeats
                             : profile.repeats == 0 || now() - start < options.seconds) {
    const double began = now();
    profile.tokens += static_cast<double>(step(++profile.repeats));
    if (options.most_events == 0) continue;
    if (std::vector<Profiler::Event>& events = profiler.events(); events.size() < options.most_events)
      events.push_back({"step", "", began, now() - began, 0, 0, device.arena().in_use()});
  }
  profile.outside_seconds = (now() - start - profiler.own_seconds) / profile.repeats;
  profile.tokens /= profile.repeats;
  // An op that beats the peak shows that something else had the cores while that was measured.
  const auto beats_peak = [peak = std::max(profile.peaks.fp32, profile.peaks.bf16)](const OpRow& row) {
    return row.flops > peak * row.seconds;
  };
  if (profile.peaks.known() &&
      std::ranges::any_of(op_rows(profiler, profile.peaks, profile.repeats, false), beats_peak))
    profile.peaks = measure_peaks(device, true);
  profile.ops = op_rows(profiler, profile.peaks, profile.repeats, false);
  profile.shapes = op_rows(profiler, profile.peaks, profile.repeats, true);
  for (const OpRow& row : profile.ops) profile.outside_seconds -= row.seconds;
  profile.events = std::move(profiler.events());
  add_memory(profile, profiler.memory, device.arena());

  const ProfilerScope unobserved(device);
  const double restart = now();
  for (int64_t number = 1; number <= profile.repeats; ++number) step(number);
  profile.seconds = (now() - restart) / profile.repeats;
}

}  // namespace

Profile profile_training(const Workload& workload, const DeviceChoice& choice,
                         const ProfileOptions& options) {
  const Recipe& recipe = workload.recipe;
  const std::unique_ptr<Device> planner = choice.open(recipe.train.precision, true),
                                device = choice.open(recipe.train.precision);
  Trainer(*planner, recipe, workload.text, *workload.rows).step(0);
  device->arena().reserve(MemoryPlan{.peak_bytes = planner->arena().peak()}.reserve_bytes());
  Profile profile = start_profile(*device, recipe.train.precision, options);
  profile.workload = concat("a training step of ", recipe.train.batch, " rows, on ", workload.summary);

  Profiler profiler;
  const ProfilerScope attached(*device, profiler);
  Trainer trainer(*device, recipe, workload.text, *workload.rows, Ranks::alone(),
                  workload.weights.empty() ? Trainer::kFromSeed : Trainer::kBlank);
  if (!workload.weights.empty()) load_weights(workload.weights, trainer.model().parameters());
  profiler.memory.assign(trainer.optimizer().first().view().data, "optimiser's moments");
  profiler.memory.assign(trainer.optimizer().second().view().data, "optimiser's moments");
  profiler.memory.assign(trainer.optimizer().average().view().data, "averaged weights");
  name_parameters(profiler.memory, trainer.model().parameters());
  time_steps(profile, profiler, options, [&](int64_t number) {
    trainer.step(number);
    return trainer.collect().front().tokens;
  });
  return profile;
}

Profile profile_sampling(const Workload& workload, int batch, const DeviceChoice& choice,
                         const ProfileOptions& options) {
  const Recipe& recipe = workload.recipe;
  SampleConfig config = recipe.sample.resolved(recipe.model, recipe.run.conditional);
  // Random weights never end a text.
  if (config.max_tokens == 0 && workload.weights.empty())
    config.max_tokens = std::min(workload.target, kSampledTokens);
  const std::unique_ptr<Device> device = choice.open(recipe.train.precision);
  Profile profile = start_profile(*device, recipe.train.precision, options);
  profile.workload = concat("sampling ", batch, batch == 1 ? " text" : " texts", " with the sampler ",
                            config.sampler, ", from ", workload.summary);

  Profiler profiler;
  const ProfilerScope attached(*device, profiler);
  const std::unique_ptr<Model> model = make_model(*device, recipe.model, workload.text);
  load_for_sampling(*model, recipe, workload.weights);
  name_parameters(profiler.memory, model->parameters());
  time_steps(profile, profiler, options, [&](int64_t number) {
    const auto prompt = [&](int64_t i) { return workload.prompt(number, i); };
    int64_t tokens = 0;
    generate(*model, config, {batch, prompt, workload.text.end, static_cast<uint64_t>(number), batch},
             [&](int64_t, const Sample& sample) { tokens += std::ssize(sample.tokens); });
    return tokens;
  });
  return profile;
}

Profile profile_op(const OpCases& op, OpTrial trial, const DeviceChoice& choice,
                   const ProfileOptions& options) {
  if (op.sized == nullptr) throw InputError(concat(op.op, " has only fixed shapes: use dlm check --time"));
  if (!op.has_bf16 && trial.precision == "bf16") throw InputError(concat(op.op, " always runs in fp32"));
  if (!op.has_bf16) trial.precision = "fp32";
  const Case test = op.sized(trial.sizes);
  const std::string sizes = trial.sizes.finish();
  const std::unique_ptr<Device> planner = choice.open(trial.precision, true),
                                device = choice.open(trial.precision);
  const DType compute = training_type(trial.precision, *device);
  try {
    time_case(test, *planner, compute, {}, trial.passes);
  } catch (const MissingKernel&) {
    throw;
  } catch (const Error& broken_contract) {
    throw InputError(concat("--shape ", sizes, ": ", broken_contract.what()));
  }
  constexpr int64_t kMostGibibytes = 16;
  if (planner->arena().peak() > kMostGibibytes << 30)
    throw InputError(concat("--shape ", sizes, ": the operands need more than ", kMostGibibytes, " GiB"));
  device->arena().reserve(planner->arena().peak());

  Profile profile = start_profile(*device, trial.precision, options);
  profile.workload = concat(op.op, " (", sizes, "), ", trial.cold ? "cold" : "warm");
  Profiler::Repeats repeats{options.repeats};
  if (options.repeats == 0) repeats = {3, kSecondsOfKernel};
  if (trial.cold) {
    repeats.before_each = cache_evictor(*device);
    // Its roof is main memory's, whatever its size.
    if (profile.peaks.known()) profile.peaks.bandwidths = {profile.peaks.bandwidths.back()};
  }
  const Profiler profiler = time_case(test, *device, compute, repeats, trial.passes);
  if (profiler.totals().empty()) throw InputError(concat(op.op, " (", sizes, ") has no backward pass"));
  profile.ops = op_rows(profiler, profile.peaks, 1, false);
  profile.shapes = op_rows(profiler, profile.peaks, 1, true);
  for (const OpRow& row : profile.ops) profile.seconds += row.seconds;
  profile.peak_bytes = device->arena().peak();
  return profile;
}

}  // namespace dlm
