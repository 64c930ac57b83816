#include <algorithm>

#include "cli/animation.h"
#include "cli/report/report.h"
#include "cli/terminal.h"
#include "data/io/files.h"
#include "sample/prompt.h"
#include "train/run/loaded_run.h"
#include "train/run/run_data.h"
#include "train/tools/profile.h"

namespace dlm {
namespace {

Json mask_of(const Figures::Attention& mask) {
  Json visible;
  for (const Visible& keys : mask.visible) visible.push_back({keys.prefix, keys.begin, keys.end});
  return {{"prompt", mask.prompt},
          {"clean", mask.clean},
          {"noisy", mask.noisy},
          {"visible", visible},
          {"remark", mask.remark}};
}

Json plotted(const std::function<double(double)>& function) {
  constexpr int kIntervals = 100;
  Json points;
  for (int i = 0; i <= kIntervals; ++i) {
    const double time = static_cast<double>(i) / kIntervals;
    points.push_back({time, rounded(function(time))});
  }
  return points;
}

// The first source that the run would be evaluated on, if it has one.
std::optional<Record> held_out_source(const RunFolder& folder, const Model& model,
                                      const Tokenizer& tokenizer) {
  try {
    return split_to_score(folder, folder.recipe(), tokenizer, model, false, nullptr).pairs.front();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

Json replay_of(const Model& model, const Tokenizer& tokenizer, const SampleConfig& sampling,
               const std::vector<Token>& prompt, int64_t seed) {
  std::vector<Frame> frames;
  FrameReader reader(tokenizer);
  Json replay = {{"sampler", sampling.sampler}, {"pieces", Json::array()}};
  const SampleRequest request{1,
                              [&](int64_t) { return prompt; },
                              tokenizer.ends(),
                              static_cast<uint64_t>(seed),
                              1,
                              [&](const Draft& draft) { frames.push_back(reader.whole(draft)); }};
  generate(model, sampling, request, [&](int64_t, const Sample& sample) { replay["ended"] = sample.ended; });

  // A long replay keeps evenly spaced frames.
  constexpr int64_t kMostFrames = 200, kMostGuesses = 8000;
  int64_t guesses = 0;
  for (const Frame& frame : frames) guesses += std::ssize(frame.guesses);
  const int64_t stride = std::max(ceil_div(std::ssize(frames), kMostFrames), ceil_div(guesses, kMostGuesses));
  const auto percent = [](float share) { return share > 0 ? std::lround(100 * std::min(share, 1.f)) : 0; };
  Json& pieces = replay["pieces"];
  for (const Frame& frame : frames) {
    const size_t fresh = pieces.size();
    for (const std::string& piece : frame.committed) pieces.push_back(piece);
    if (frame.calls % stride != 0 && !frame.is_last) continue;
    Json shown = Json::array();
    for (const Frame::Guess& guess : frame.guesses)
      shown.push_back({guess.text, percent(guess.noise), percent(guess.confidence)});
    replay["frames"].push_back({{"calls", frame.calls},
                                {"fresh", fresh},
                                {"tokens", pieces.size()},
                                {"accepted", frame.accepted},
                                {"rejected", frame.rejected},
                                {"guesses", shown}});
  }
  return replay;
}

// The run's own sampler first. A left-to-right model also gets every other one that fits it.
std::vector<SampleConfig> samplings_of(const Recipe& recipe) {
  constexpr int kLongestReplay = 96;  // tokens
  SampleConfig config = recipe.sample;
  if (config.max_tokens == 0 || config.max_tokens > kLongestReplay) config.max_tokens = kLongestReplay;
  std::vector<SampleConfig> samplings{config.resolved(recipe.model, recipe.run.conditional)};
  if (!recipe.method().sampling.streams) return samplings;
  for (const std::string& name : recipe.method().sampling.names) {
    if (name == samplings.front().sampler) continue;
    config.sampler = name;
    try {
      samplings.push_back(config.resolved(recipe.model, recipe.run.conditional));
    } catch (const InputError&) {
      continue;
    }
  }
  return samplings;
}

Json replays_of(const RunFolder& folder, const Model& model, const Tokenizer& tokenizer, const Recipe& recipe,
                const ReportOptions& options) {
  const bool conditional = recipe.run.conditional;
  const std::optional<Record> prompt = options.prompt || !conditional
                                           ? Record{options.prompt.value_or("")}
                                           : held_out_source(folder, model, tokenizer);
  if (!prompt) return {{"no_replay", "The run's data gave no input to sample from. Give one with --prompt."}};
  const Prompt made = make_prompt(*prompt, conditional, recipe.data, tokenizer, print_notice);
  Json replays;
  for (const SampleConfig& sampling : samplings_of(recipe)) {
    replays.push_back(replay_of(model, tokenizer, sampling, made.tokens, options.seed));
    replays.back()["lead"] = made.is_answered ? made.text + "\n" : made.lead();
  }
  return {{"replays", replays}};
}

Json profile_of(const Workload& workload, const DeviceChoice& device) {
  const Profile profile = profile_training(workload, device, {.seconds = 0.2});
  Json ops;
  for (const OpRow& row : profile.ops) {
    ops.push_back({{"op", row.op},
                   {"calls", row.calls},
                   {"seconds", row.seconds},
                   {"flops", row.flops},
                   {"bytes", row.bytes},
                   {"roof_seconds", row.roof_seconds}});
  }
  ops.push_back({{"op", "outside any op"}, {"seconds", profile.outside_seconds}});
  return {{"summary",
           concat("This is ", profile.workload, ", in ", profile.precision, " on ", profile.device, ".")},
          {"seconds", profile.seconds},
          {"ops", ops},
          {"memory", profile.memory}};
}

}  // namespace

std::vector<Recipe> replayed_recipes(const RunFolder& folder, const ReportOptions& options) {
  Recipe recipe = folder.recipe();
  for (const std::string& assignment : options.assignments) recipe.set(assignment);
  std::vector<Recipe> recipes;
  for (const SampleConfig& sampling : samplings_of(recipe)) recipes.emplace_back(recipe).sample = sampling;
  return recipes;
}

Json model_figures(const RunFolder& folder, const ReportOptions& options) {
  Recipe recipe = folder.sampling_recipe();
  for (const std::string& assignment : options.assignments) recipe.set(assignment);
  const bool has_weights = is_file(folder.averaged_weights());
  LoadedRun run;
  run.load(folder, recipe, options.device, has_weights ? std::optional("ema") : std::nullopt);
  Model* const model = run.model.get();
  const auto [title, mask, ladder, schedule] = recipe.method().figures(*model, recipe.model);
  Json figures = {{"method", title},
                  {"parameters", model->parameters().count()},
                  {"is_bound", model->measure() == Measure::kBound},
                  {"mask", mask_of(mask)},
                  {"ladder", {{"times", ladder.times}, {"remark", ladder.remark}}}};

  Json& curve = figures["schedule"];
  if (schedule.at) curve = {{"title", schedule.title}, {"x", schedule.x}, {"y", schedule.y}};
  if (schedule.is_learned) {
    LoadedRun fresh;
    fresh.load(folder, recipe, options.device, std::nullopt);
    curve["initial"] = plotted(recipe.method().figures(*fresh.model, recipe.model).schedule.at);
  }
  if (schedule.at && (has_weights || !schedule.is_learned)) curve["points"] = plotted(schedule.at);
  if (has_weights && !options.no_replay) {
    figures.update(replays_of(folder, *model, run.tokenizer, recipe, options));
  } else {
    figures["no_replay"] =
        has_weights ? "Left out by --no-replay or --watch." : "This run has saved no weights yet.";
  }
  if (options.no_profile) {
    figures["no_profile"] = "Left out by --no-profile or --watch.";
    return figures;
  }
  // A run that diverged, or that does not fit this machine, still gets its page.
  try {
    figures["profile"] = profile_of(quick_workload(folder, recipe, *model), options.device);
  } catch (const Error& error) {
    figures["no_profile"] = concat("A training step failed here: ", error.what());
  }
  return figures;
}

}  // namespace dlm
