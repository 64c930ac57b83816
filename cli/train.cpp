#include <fmt/format.h>

#include "cli/data_flags.h"
#include "cli/job.h"
#include "cli/terminal.h"
#include "cli/training_display.h"
#include "data/tokenised.h"
#include "train/diagnosis.h"
#include "train/facts.h"
#include "train/fine_tuning.h"
#include "train/key_scopes.h"
#include "train/run_data.h"

namespace dlm {
namespace {

constexpr const char* kInheritedLoss = "init.loss";

double mebibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

bool reads_standard_input(const std::vector<std::string>& paths) {
  return std::find(paths.begin(), paths.end(), "-") != paths.end();
}

class TrainCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("recipe", recipe_name_, "A TOML file, or a name from `dlm recipes`");
    flags.add("--out", out_, "The new run's folder");
    flags.add("--resume", resume_, "Continue the run in this folder");
    flags.add("--init", init_, "Fine-tune: start from this run's weights, and its recipe if none is given");
    data_flags_.declare(flags, "Files of text or tables; folders; shards (default: the built-in task)");
    flags.add("--valid", valid_, "Files for validation, in place of a share of the others");
    flags.add_count("--steps", steps_, 1, INT32_MAX, "The schedule's length");
    flags.add("--minutes", minutes_, "Time a few steps, then fix the length that takes this long");
    flags.add_count("--stop-at", stop_at_, 1, INT32_MAX, "Save and stop after this step");
    flags.add_count("--seed", seed_, 0, INT64_MAX, "Decides every random number");
    flags.add_repeated("--set", assignments_, "key=value, over the recipe's (see `dlm recipes --keys`)");
    flags.add("--dry-run", dry_run_, "Print the parameters and the peak memory, and train nothing");
    flags.add("--profile", profile_, "End with the time that each op took");
    flags.add("--json", json_, "Print the result as JSON");
    job_.declare(flags);
  }

  int run() override {
    return job_.run([this] { return run_rank(job_.ranks()); });
  }

 private:
  int run_rank(Ranks& ranks) const {
    const double started = now();
    RunFolder folder(resume_.empty() ? out_ : resume_);
    Recipe recipe = resume_.empty() ? new_recipe(folder) : stored_recipe(folder);
    if (resume_.empty()) expect_step_within_limits(recipe.train);
    recipe.check();
    std::optional<ParentRun> parent;
    if (resume_.empty() && !recipe.run.init.empty())
      parent.emplace(recipe.run.init).hand_down(recipe, print_notice);
    recipe.sample.resolved(recipe.model, false);
    expect_effect(recipe, {.trains = true, .reads_data = true});
    expect_work_for(ranks, recipe.train);
    if (ranks.count() > 1 &&
        (reads_standard_input(recipe.data.files) || reads_standard_input(recipe.data.valid)))
      throw InputError("several ranks cannot share standard input; give the data as a file");
    const std::unique_ptr<Device> device = job_.device().open(recipe.train.precision, dry_run_);
    if (recipe.train.precision == "auto")
      recipe.train.precision = compute_type("auto", *device) == DType::kBf16 ? "bf16" : "fp32";

    if (lacks_its_data(recipe)) return print_plan(plan_full_rows(recipe, job_.device()));

    const TrainingData data =
        resume_.empty() ? data_for_new_run(recipe, parent ? &parent->folder() : nullptr, print_notice)
                        : data_for_resuming(folder, recipe, print_notice);
    const Dataset& dataset = data.dataset;
    const TextShape text = recipe.text_shape(dataset.tokenizer, dataset.embeddings);
    if (parent) {
      const std::unique_ptr<Device> shapes = job_.device().open(recipe.train.precision, true);
      parent->expect_fit(recipe, make_model(*shapes, recipe.model, text)->parameters());
    }
    Facts facts = facts_of(recipe, *device, dataset);
    if (!resume_.empty()) expect_same_data(folder, facts, print_notice);
    expect_agreement(ranks, facts);
    expect_agreement(
        ranks, {{"--stop-at", concat(stop_at_)}, {"--minutes", fmt::format("{}", minutes_.value_or(0))}});
    MemoryPlan plan = plan_memory(recipe, dataset, job_.device());
    if (dry_run_) return print_plan(plan);
    if (minutes_) {
      reserve_memory(*job_.device().open(recipe.train.precision), plan, recipe);
      recipe.train.steps = steps_until(started + 60 * *minutes_, recipe, dataset, job_.device(), ranks);
      facts["train.steps"] = concat(recipe.train.steps);
      plan = plan_memory(recipe, dataset, job_.device());
    }
    reserve_memory(*device, plan, recipe);
    verify(data.shards);
    Trainer trainer(*device, recipe, text, *dataset.train, ranks);
    if (writes()) {
      if (resume_.empty()) {
        // Every rank then loads this checkpoint, as after a kill, and the parent is never needed again.
        folder.create(recipe, dataset, [&] {
          record_texts(folder, data);
          if (!parent) return;
          parent->start(trainer, recipe);
          facts[kInheritedLoss] =
              fmt::format("{}", loss_on_first_rows(trainer, recipe.train, *dataset.train));
          save_checkpoint(folder.checkpoint(), trainer, {}, folder.ties());
        });
      } else {
        record_texts(folder, data);
      }
      record_start(folder, facts, ranks.count());
    }
    ranks.most(0);  // waits for the folder
    parent.reset();
    print_notice(fmt::format(
        "{} parameters, {} tokens in the vocabulary, {} rows; {} steps of {} in {}, {:.1f} MiB at peak; {}{}",
        plan.parameters, dataset.tokenizer.size(), dataset.train->size(), recipe.train.steps,
        recipe.train.batch, recipe.train.precision, mebibytes(plan.peak_bytes),
        ranks.count() > 1 ? concat(ranks.count(), " ranks, each on ") : "", device->description()));
    return run_loop(trainer, recipe, dataset, folder);
  }

  bool writes() const { return !dry_run_ && job_.ranks().leads(); }

  // A recipe that names its tokenizer or packs its rows is not meant for the built-in task.
  bool lacks_its_data(const Recipe& recipe) const {
    const DataOptions& data = recipe.data;
    return dry_run_ && resume_.empty() && recipe.run.init.empty() && data.files.empty() &&
           (!data.tokenizer.empty() || data.pack);
  }

  Recipe new_recipe(const RunFolder& folder) const {
    if (recipe_name_.empty() && init_.empty())
      throw InputError("give a recipe, such as clock-tiny, or --resume DIR");
    if (out_.empty() && !dry_run_) throw InputError("give --out DIR, a new folder for the run");
    if (steps_ && minutes_) throw InputError("give --steps or --minutes, not both");
    if (minutes_ && !(*minutes_ > 0 && *minutes_ < 1e7))
      throw InputError("--minutes must be a positive number");
    Recipe recipe = recipe_name_.empty() ? RunFolder(init_).recipe() : Recipe::load(recipe_name_);
    if (recipe_name_.empty() && data_flags_.has_files()) recipe.data.valid.clear();
    // Trained weights expect the whole logit prior, so it fades in again only if that is asked of this run.
    int& warmup = recipe.model.clock.prior_warmup;
    if (!init_.empty() && (!recipe.given.contains("clock.prior_warmup") ||
                           warmup == RunFolder(init_).recipe().model.clock.prior_warmup))
      warmup = 0;
    for (const std::string& assignment : assignments_) recipe.set(assignment);
    if (!init_.empty()) recipe.run.init = init_;
    data_flags_.apply(recipe);
    recipe.data.read.first_release = false;
    if (!valid_.empty()) recipe.data.valid = valid_;
    if (steps_) recipe.train.steps = static_cast<int>(*steps_);
    if (seed_) recipe.train.seed = *seed_;
    recipe.run.conditional = holds_pairs(recipe.data) && !(lacks_its_data(recipe) && recipe.data.pack);
    if (writes()) folder.expect_unused();
    return recipe;
  }

  Recipe stored_recipe(RunFolder& folder) const {
    if (!recipe_name_.empty() || !out_.empty() || !init_.empty() || data_flags_.any() || !valid_.empty() ||
        steps_ || minutes_ || seed_ || !assignments_.empty()) {
      throw InputError(
          "--resume takes the recipe and the data from the run; leave out the flags that would change them");
    }
    Recipe recipe = folder.recipe();
    expect_same_recipe(folder, recipe);
    if (writes()) folder.lock();
    return recipe;
  }

  int print_plan(const MemoryPlan& plan) const {
    print_result(json_ ? JsonLine()
                             .integer("parameters", plan.parameters)
                             .integer("state_bytes", plan.state_bytes)
                             .integer("peak_bytes", plan.peak_bytes)
                             .str()
                       : fmt::format("parameters   {}\npeak memory  {:.1f} MiB of tensors: {:.1f} for "
                                     "weights, gradients and the optimiser, {:.1f} for activations",
                                     plan.parameters, mebibytes(plan.peak_bytes), mebibytes(plan.state_bytes),
                                     mebibytes(plan.peak_bytes - plan.state_bytes)));
    return 0;
  }

  int run_loop(Trainer& trainer, const Recipe& recipe, const Dataset& dataset,
               const RunFolder& folder) const {
    Device& device = trainer.model().device();
    const Overlap overlap = writes() ? trained_texts(folder).overlap(dataset.valid) : Overlap();
    TrainingDisplay display(trainer.model().measure(), overlap);
    Profiler profiler;
    std::optional<ProfilerScope> profiling;
    if (profile_) profiling.emplace(device, profiler);
    const double start = now();
    const int64_t done = train(trainer, recipe, dataset, overlap, folder, stop_at_, display);
    const double seconds = now() - start;
    if (profile_) print_profile(profiler, seconds);
    JsonLine result = JsonLine()
                          .integer("step", done)
                          .integer("steps", recipe.train.steps)
                          .number("seconds", seconds)
                          .integer("peak_bytes", device.arena().peak())
                          .integer("sources_cut", dataset.cuts.sources)
                          .integer("targets_cut", dataset.cuts.targets)
                          .integer("records_dropped", dataset.cuts.dropped)
                          .integer("tokens_dropped", dataset.cuts.dropped_tokens);
    if (done == recipe.train.steps) {
      expect_no_divergence(trainer, recipe.train, *dataset.train,
                           std::strtod(folder.first_start()[kInheritedLoss].c_str(), nullptr));
    }
    if (json_) print_result(add_overlap(result, overlap).str());
    print_notice(
        done < recipe.train.steps
            ? concat("saved at step ", done, "; to go on: dlm train --resume ", folder.path())
            : concat("finished ", done, " steps; to see what it writes: dlm sample ", folder.path()));
    const int signal = job_.ranks().most(TrainingDisplay::signal());
    return signal == 0 ? 0 : 128 + signal;
  }

  std::string recipe_name_, out_, resume_, init_;
  std::vector<std::string> valid_, assignments_;
  std::optional<int64_t> steps_, seed_;
  std::optional<double> minutes_;
  int64_t stop_at_ = INT64_MAX;
  bool dry_run_ = false, profile_ = false, json_ = false;
  DataFlags data_flags_;
  Job job_;
};

const bool registered = add_command<TrainCommand>(
    {"train", "Train a model, or continue a run",
     "dlm train clock-tiny --data pairs.tsv --source toxic --target neutral --out run --minutes 10"});

}  // namespace
}  // namespace dlm
