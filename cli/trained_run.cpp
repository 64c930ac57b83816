#include "cli/trained_run.h"

#include <fmt/format.h>

#include "cli/sweep.h"
#include "cli/terminal.h"
#include "train/checkpoint.h"
#include "train/facts.h"

namespace dlm {

void TrainedRun::declare(Flags& flags) {
  flags.add("run", path_, "A folder that dlm train wrote", Flags::kRequired);
  flags.add("--weights", weights_, "ema (the default), raw, or best: the average at the best validation");
  flags.add("--sampler", sampler_,
            "Clock: standard, confidence, ssd, ar. BD3LM and MDLM: ancestral, first-hitting, confidence. "
            "Smoothie: rebuild, ddpm, ddim, hybrid");
  flags.add_count("--steps", steps_, 1, 65536,
                  "Smoothie's solver steps, or N, the calls that see each token");
  flags.add("--delta", delta_, "δ̃, the noise of Smoothie's solvers");
  flags.add("--eta", eta_,
            "η, the top probability at which the confidence sampler commits; it makes that the default");
  flags.add_count("--seed", seed, 0, INT64_MAX, "Decides every random number (default: 0)");
  flags.add_count("--batch", batch, 1, 65536, "Texts in one forward pass (default: 32)");
  flags.add_repeated("--set", assignments_, "key=value, for a sample.* or data.* key or train.precision");
  job.declare(flags);
}

void TrainedRun::open() {
  const RunFolder folder(path_);
  recipe = folder.recipe();
  if (recipe.train.precision == "bf16") recipe.train.precision = "auto";  // only where it is the faster
  for (const std::string& assignment : assignments_) {
    recipe.set(assignment);
    if (!assignment.starts_with("sample.") && !assignment.starts_with("data.") &&
        !assignment.starts_with("train.precision")) {
      throw InputError(
          concat("--set ", assignment,
                 ": only sample.* and data.* keys and train.precision can change after training"));
    }
  }
  if (!sampler_.empty()) recipe.set("sample.sampler=" + sampler_);
  if (steps_) recipe.set(concat(steps_key(recipe.model.reads_embeddings()), "=", *steps_));
  recipe.check();
  unresolved_ = recipe.sample;
  recipe.sample = sampling_with({});
  tokenizer = folder.tokenizer();
  device = job.device().open(recipe.train.precision);
  model = make_model(*device, recipe.model, recipe.text_shape(tokenizer, folder.embeddings()));
  model->parameters().allocate(*device, compute_type(recipe.train.precision, *device), false);
  step = load_weights(folder.weights(weights_), model->parameters());
  Facts facts = facts_of(recipe, *device);
  facts.insert({{"step", concat(step)},
                {"--weights", weights_},
                {"--seed", concat(seed)},
                {"--batch", concat(batch)}});
  expect_agreement(job.ranks(), facts);
}

SampleConfig TrainedRun::sampling_with(const std::vector<std::string>& assignments) const {
  Recipe changed = recipe;
  changed.sample = unresolved_;
  bool names_eta = false;
  const auto apply = [&](const std::string& assignment, const char* flag) {
    changed.set(assignment, flag);
    const std::string key = assignment.substr(0, assignment.find('='));
    names_eta = names_eta || key == "sample.threshold";
    if (recipe.model.reads_embeddings() ? key == "sample.threshold" || key == "sample.updates"
                                        : key == "sample.delta" || key == "sample.steps") {
      throw InputError(concat(flag, ": ", key, " has no effect on the method ", recipe.model.method));
    }
  };
  if (delta_) apply(fmt::format("sample.delta={}", *delta_), "--delta");
  if (eta_) apply(fmt::format("sample.threshold={}", *eta_), "--eta");
  for (const std::string& assignment : assignments) apply(assignment, "--sweep");
  if (names_eta && changed.sample.sampler == "auto") changed.sample.sampler = "confidence";
  return changed.sample.resolved(recipe.model, recipe.run.conditional);
}

void TrainedRun::write(const std::vector<std::string>& prompts, int64_t repeats, const Take& take) const {
  const int64_t count = std::ssize(prompts) * repeats;
  if (count > INT32_MAX) throw InputError(concat(count, " samples are too many for one command"));
  std::vector<std::vector<Token>> encoded;
  for (const std::string& prompt : prompts) {
    const std::string place = prompts.size() > 1 ? concat("prompt ", encoded.size() + 1, ": ") : "";
    encoded.push_back(encode_prompt(prompt, recipe.run.conditional, recipe.data, tokenizer,
                                    [&](const std::string& line) { print_notice(place + line); }));
  }
  const SampleRequest request{count,
                              [&](int64_t i) { return encoded[i / repeats]; },
                              tokenizer.special().end,
                              static_cast<uint64_t>(seed),
                              static_cast<int>(batch),
                              watch};
  generate(
      *model, recipe.sample, request,
      [&](int64_t i, const Sample& sample) {
        take(prompts[i / repeats], tokenizer.decode(sample.tokens), sample);
        if (count > batch && i + 1 < count) print_status(concat(i + 1, "/", count, " samples"));
      },
      job.ranks());
}

}  // namespace dlm
