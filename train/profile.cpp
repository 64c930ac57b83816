#include "train/profile.h"

#include <algorithm>
#include <numeric>

#include "train/checkpoint.h"

namespace dlm {
namespace {

constexpr double kSecondsOfSteps = 1, kSecondsOfKernel = 0.2;
constexpr int kSampledTokens = 64;  // unless the recipe says: random weights never end a text

class RandomRows : public Corpus {
 public:
  RandomRows(RowShape shape, int vocabulary) : shape_(shape), vocabulary_(vocabulary) {}

  int64_t size() const override { return 1 << 20; }
  RowShape shape(int64_t) const override { return shape_; }
  Example at(int64_t row) const override {
    const Stream stream = random_stream(0, Purpose::kCheck, row);
    Example example{shape_, std::vector<Token>(shape_.prompt + shape_.target)};
    for (size_t i = 0; i < example.tokens.size(); ++i) example.tokens[i] = stream.below(vocabulary_, i);
    return example;
  }

 private:
  RowShape shape_;
  int vocabulary_;
};

// Learning a table takes long, and its values do not change the work.
std::shared_ptr<const EmbeddingTable> random_table(const Recipe& recipe, int vocabulary) {
  if (!recipe.model.reads_embeddings()) return nullptr;
  EmbeddingTable table;
  table.width = recipe.embeddings.width > 0 ? recipe.embeddings.width : recipe.model.network.width;
  table.tokens.resize(vocabulary);
  std::iota(table.tokens.begin(), table.tokens.end(), 0);
  const Stream stream = random_stream(0, Purpose::kCheck, 0);
  for (int32_t token = 0; token < vocabulary; ++token) {
    for (int i = 0; i < table.width; ++i)
      table.values.push_back(std::sqrt(12.f) * (stream.uniform(token, 0, i) - 0.5f));
  }
  return std::make_shared<EmbeddingTable>(std::move(table));
}

std::string data_summary(const DataOptions& data) {
  if (data.files.empty()) return "the built-in task";
  return data.files.size() == 1 ? data.files[0]
                                : concat(data.files[0], " and ", data.files.size() - 1, " more");
}

Profile start_profile(Device& device, const std::string& precision, const ProfileOptions& options) {
  const bool is_bf16 = compute_type(precision, device) == DType::kBf16;
  Profile profile{device.description(), precision != "auto" ? precision : is_bf16 ? "bf16" : "fp32"};
  if (options.peaks) profile.peaks = measure_peaks(device);
  return profile;
}

void name_parameters(MemoryLedger& memory, const Parameters& parameters) {
  memory.assign(parameters.values().view().data, "weights");
  memory.assign(parameters.rounded().view().data, "weights in bf16");
  memory.assign(parameters.gradients().view().data, "gradients");
}

void add_memory(Profile& profile, MemoryLedger& memory, const Arena& arena) {
  const std::map<std::string, std::string> known_as{{"", "uploads and constants"},
                                                    {"scatter_rows: target", "KV cache"},
                                                    {"fixed_add: sums", "gradient sum"}};
  int64_t gaps = profile.peak_bytes = arena.peak();
  for (const auto& [owner, bytes] : memory.at_peak()) {
    profile.memory.emplace_back(known_as.contains(owner) ? known_as.at(owner) : owner, bytes);
    gaps -= bytes;
  }
  if (gaps > 0) profile.memory.emplace_back("gaps between blocks", gaps);
  std::stable_sort(profile.memory.begin(), profile.memory.end(),
                   [](const auto& a, const auto& b) { return a.second > b.second; });
}

// `step(number)` returns its tokens. Step 0 warms up. The others run twice, since waiting for each op slows a
// step down: under the profiler, which is attached, and then without.
void time_steps(Profile& profile, Profiler& profiler, const ProfileOptions& options,
                const std::function<int64_t(int64_t)>& step) {
  Device& device = *profiler.device;
  step(0);
  profiler.totals.clear();
  profiler.own_seconds = 0;
  profiler.most_events = options.most_events;
  const double start = now();
  while (options.repeats > 0 ? profile.repeats < options.repeats
                             : profile.repeats == 0 || now() - start < kSecondsOfSteps) {
    const double began = now();
    profile.tokens += static_cast<double>(step(++profile.repeats));
    if (profiler.events.size() < options.most_events)
      profiler.events.push_back({"step", "", began, now() - began, 0, 0, device.arena().in_use()});
  }
  profile.outside_seconds = (now() - start - profiler.own_seconds) / profile.repeats;
  profile.tokens /= profile.repeats;
  // An op that beats the peak shows that something else had the cores while that was measured.
  const auto beats_peak = [peak = std::max(profile.peaks.fp32, profile.peaks.bf16)](const OpRow& row) {
    return row.flops > peak * row.seconds;
  };
  if (profile.peaks.known() &&
      std::ranges::any_of(op_rows(profiler, profile.peaks, profile.repeats, false), beats_peak))
    profile.peaks = measure_peaks(device);
  profile.ops = op_rows(profiler, profile.peaks, profile.repeats, false);
  profile.shapes = op_rows(profiler, profile.peaks, profile.repeats, true);
  for (const OpRow& row : profile.ops) profile.outside_seconds -= row.seconds;
  profile.events = std::move(profiler.events);
  add_memory(profile, profiler.memory, device.arena());

  const ProfilerScope unobserved(device);
  const double restart = now();
  for (int64_t number = 1; number <= profile.repeats; ++number) step(number);
  profile.seconds = (now() - restart) / profile.repeats;
}

}  // namespace

Workload random_workload(Recipe recipe, Sizes sizes) {
  recipe.check();
  const DataOptions& data = recipe.data;
  // A pair's prompt holds two special tokens, and its target one.
  const int source = data.source_length > 0 ? std::min(data.source_length + 2, data.context - 1) : 1;
  const int prompt = sizes.count("prompt", source, 1, data.source_length > 0 ? source : data.context - 1);
  const int room =
      std::min(data.context - prompt, data.target_length > 0 ? data.target_length + 1 : INT32_MAX);
  const RowShape shape{prompt, sizes.count("target", room, 1, room), true};
  const int vocabulary = sizes.count("vocabulary", data.vocabulary, 2, 1 << 20);
  recipe.run.conditional = prompt > 1;
  if (recipe.sample.max_tokens == 0) recipe.sample.max_tokens = std::min(shape.target, kSampledTokens);
  TextShape text{vocabulary,
                 data.context,
                 vocabulary - 1,
                 data.source_length,
                 data.target_length,
                 recipe.run.conditional,
                 random_table(recipe, vocabulary)};
  return {recipe, std::move(text), std::make_shared<RandomRows>(shape, vocabulary),
          concat("random tokens (", sizes.finish(), ")")};
}

Workload data_workload(Recipe recipe, const Notice& notice) {
  recipe.check();
  const Dataset dataset = load_dataset(recipe.data, std::nullopt, notice);
  recipe.run.conditional = dataset.conditional;
  if (recipe.sample.max_tokens == 0) recipe.sample.max_tokens = kSampledTokens;
  return {recipe, recipe.text_shape(dataset.tokenizer, random_table(recipe, dataset.tokenizer.size())),
          dataset.train, data_summary(recipe.data)};
}

Workload run_workload(const RunFolder& run, const Notice& notice, std::optional<Recipe> changed) {
  const Recipe recipe = changed ? *std::move(changed) : run.recipe();
  recipe.check();
  const Dataset dataset = load_dataset(recipe.data, run.tokenizer(), notice);
  return {recipe, recipe.text_shape(dataset.tokenizer, run.embeddings()), dataset.train,
          data_summary(recipe.data), run.weights("ema")};
}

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
  Trainer trainer(*device, recipe, workload.text, *workload.rows);
  if (!workload.weights.empty()) load_weights(workload.weights, trainer.model().parameters());
  name_parameters(profiler.memory, trainer.model().parameters());
  profiler.memory.assign(trainer.optimizer().first().view().data, "optimiser's moments");
  profiler.memory.assign(trainer.optimizer().second().view().data, "optimiser's moments");
  profiler.memory.assign(trainer.optimizer().average().view().data, "averaged weights");
  time_steps(profile, profiler, options, [&](int64_t number) {
    trainer.step(number);
    return trainer.collect().front().tokens;
  });
  return profile;
}

Profile profile_sampling(const Workload& workload, int batch, const DeviceChoice& choice,
                         const ProfileOptions& options) {
  const Recipe& recipe = workload.recipe;
  const SampleConfig config = recipe.sample.resolved(recipe.model, recipe.run.conditional);
  const std::unique_ptr<Device> device = choice.open(recipe.train.precision);
  Profile profile = start_profile(*device, recipe.train.precision, options);
  profile.workload = concat("sampling ", batch, batch == 1 ? " text" : " texts", " with the sampler ",
                            config.sampler, ", from ", workload.summary);

  Profiler profiler;
  const ProfilerScope attached(*device, profiler);
  const std::unique_ptr<Model> model = make_model(*device, recipe.model, workload.text);
  model->parameters().allocate(*device, compute_type(recipe.train.precision, *device), false);
  if (workload.weights.empty()) {
    model->parameters().initialise(recipe.train.seed);
  } else {
    load_weights(workload.weights, model->parameters());
  }
  name_parameters(profiler.memory, model->parameters());
  time_steps(profile, profiler, options, [&](int64_t number) {
    const auto prompt = [&](int64_t i) {
      Example example = workload.rows->at(scheduled_row(recipe.train, workload.rows->size(), number, i));
      example.tokens.resize(example.shape.prompt);
      return example.tokens;
    };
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
  const DType compute = compute_type(trial.precision, *device);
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
  if (profiler.totals.empty()) throw InputError(concat(op.op, " (", sizes, ") has no backward pass"));
  profile.ops = op_rows(profiler, profile.peaks, 1, false);
  profile.shapes = op_rows(profiler, profile.peaks, 1, true);
  for (const OpRow& row : profile.ops) profile.seconds += row.seconds;
  profile.peak_bytes = device->arena().peak();
  return profile;
}

}  // namespace dlm
