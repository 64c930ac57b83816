#include "cli/trained_run.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "cli/terminal.h"

namespace dlm {

void TrainedRun::declare(Flags& flags) {
  flags.add("run", path_, "A folder that dlm train wrote", Flags::kRequired);
  flags.add("--weights", weights_, "ema (the default), raw, or best: the average at the best validation");
  std::string samplers = "One of the method's own";
  for (const auto& [name, method] : methods())
    samplers += fmt::format(". {}: {}", name, fmt::join(method.sampling.names, ", "));
  flags.add("--sampler", sampler_, samplers);
  flags.add_count("--steps", steps_, 1, 65536, "A solver's steps, or N, the calls that see each token");
  flags.add("--delta", delta_, "δ̃, a solver's noise");
  flags.add("--eta", eta_,
            "η, the top probability at which the confidence sampler commits; it makes that the default");
  flags.add_count("--best-of", best_of_, 1, 1024,
                  "Draw so many texts for each sample, and keep the one that agrees most with the others");
  flags.add_count("--seed", seed, 0, INT64_MAX, "Decides every random number (default: 0)");
  flags.add_count("--batch", batch, 1, 65536, "Texts in one forward pass (default: 32)");
  flags.add_repeated("--set", assignments_, "key=value, for a sample.* or data.* key or train.precision");
  job.declare(flags);
}

TrainedRun TrainedRun::with_path(std::string path) const {
  TrainedRun other = *this;
  other.path_ = std::move(path);
  return other;
}

void TrainedRun::open(const Use& use, const std::vector<std::string>& sweeps, const DataFlags& data) {
  const RunFolder folder(path_);
  recipe = folder.sampling_recipe();
  for (const std::string& assignment : assignments_) recipe.set(assignment);
  if (!sampler_.empty()) recipe.set("sample.sampler=" + sampler_, "--sampler");
  if (steps_) recipe.set(concat(recipe.method().sampling.steps_key, "=", *steps_), "--steps");
  if (delta_) recipe.set(fmt::format("sample.delta={}", *delta_), "--delta");
  if (eta_) recipe.set(fmt::format("sample.threshold={}", *eta_), "--eta");
  if (best_of_) recipe.set(concat("sample.best_of=", *best_of_), "--best-of");
  if (data.has_files()) data.apply(recipe);
  // A chat model answers pairs, whatever it was converted or trained with.
  if (use.writes_texts && data.has_files() && !recipe.run.conditional && !recipe.data.read.source.empty())
    recipe.run.conditional = folder.tokenizer().has_template();
  choose_samplings(use, sweeps);
  load(folder, recipe, job.device(), weights_);
  Facts facts = facts_of(recipe, *device);
  facts.insert({{"step", concat(step)},
                {"--weights", weights_},
                {"--sweep", fmt::format("{}", fmt::join(sweeps, " "))},
                {"--seed", concat(seed)},
                {"--batch", concat(batch)}});
  expect_agreement(job.ranks(), facts);
}

void TrainedRun::choose_samplings(const Use& use, const std::vector<std::string>& sweeps) {
  std::vector<Recipe> recipes;
  for (const Setting& setting : expand_sweeps(sweeps, recipe.method().sampling.steps_key)) {
    Recipe& changed = recipes.emplace_back(recipe);
    for (const std::string& assignment : setting.assignments()) changed.set(assignment, "--sweep");
    samplings.push_back({setting, chosen_sampling(changed)});
  }
  expect_effect(recipes, use);
  for (const Recipe& changed : recipes) changed.check();
  recipe.sample = samplings.front().config;
}

std::vector<Prompt> TrainedRun::prompts_of(std::span<const Record> asked, int64_t earlier,
                                           bool are_raw) const {
  std::vector<Prompt> prompts;
  for (const Record& record : asked) {
    const std::string place =
        earlier + asked.size() > 1 ? concat("prompt ", earlier + prompts.size() + 1, ": ") : "";
    const auto notice = [&](const std::string& line) { print_notice(place + line); };
    prompts.push_back(are_raw ? raw_prompt(record.source, recipe.run.conditional, recipe.data, tokenizer)
                              : make_prompt(record, recipe.run.conditional, recipe.data, tokenizer, notice));
  }
  return prompts;
}

// Short of the context, the limit is that of a canvas.
void TrainedRun::explain_stop(const Prompt& prompt, const Sample& sample) {
  const int64_t written = std::ssize(sample.tokens);
  if (sample.ended || written >= recipe.sample.max_tokens || std::exchange(has_explained_stop_, true)) return;
  const int canvas = recipe.data.target_length;
  const bool fills_canvas =
      canvas > 0 && written >= canvas && std::ssize(prompt.tokens) + written < recipe.data.context;
  print_notice(concat("a sample stopped after ", written, " tokens, short of sample.max_tokens, since ",
                      fills_canvas
                          ? concat("data.target_length is ", canvas)
                          : concat("data.context is ", recipe.data.context, " and includes the prompt")));
}

void TrainedRun::write(const std::vector<Prompt>& prompts, int64_t repeats, const Take& take) {
  const int64_t count = std::ssize(prompts) * repeats;
  if (count > INT32_MAX) throw InputError(concat(count, " samples are too many for one command"));
  const SampleRequest request{count,
                              [&](int64_t i) { return prompts[i / repeats].tokens; },
                              tokenizer.ends(),
                              static_cast<uint64_t>(seed),
                              static_cast<int>(batch),
                              watch,
                              {},
                              &numbers_,
                              kept};
  generate(
      *model, recipe.sample, request,
      [&](int64_t i, const Sample& sample) {
        const Prompt& prompt = prompts[i / repeats];
        take(prompt, decode_after(prompt.tokens, sample.tokens, tokenizer), sample);
        explain_stop(prompt, sample);
        if (count > batch && i + 1 < count) print_status(concat(i + 1, "/", count, " samples"));
      },
      job.ranks());
}

}  // namespace dlm
