#include "train/tuning/tuner.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "data/io/files.h"
#include "engine/tape.h"
#include "engine/tools/tuning.h"
#include "train/step/trainer.h"

namespace dlm {
namespace {

constexpr int kRounds = 3;
constexpr double kLeastGain = 0.03;
constexpr double kBf16Tolerance = 0.1;  // of a result's norm

struct Site {
  int count = 0;
  bool holds_others = false;
  std::vector<double> seconds;  // the least of the rounds, for each variant
};

class Tuner {
 public:
  Tuner(Device& device, const std::function<void()>& work, const std::vector<Tensor>& results, Trials& trials,
        const Notice& notice)
      : device_(device),
        tuning_(*device.tuning),
        work_(work),
        results_(results),
        trials_(trials),
        notice_(notice) {}

  std::vector<TunedSite> run() {
    Tuning before = std::exchange(tuning_, {});
    find_sites();
    for (const Tensor& result : results_) expected_.push_back(read<float>(result));
    // A site that holds others is timed with their winners.
    for (const bool holds_others : {false, true}) {
      std::vector<std::string> names;
      for (const auto& [name, site] : sites_) {
        if (site.holds_others == holds_others) names.push_back(name);
      }
      time_variants(names);
      choose_winners(names);
    }
    // Only what the winners ask of a library is kept.
    tuning_.settings.clear();
    work_();
    std::vector<TunedSite> tuned;
    for (const auto& [name, site] : sites_) {
      const int variant = tuning_.variants[name];
      tuned.push_back({name, variant, site.seconds[0], site.seconds[variant]});
    }
    tuning_.variants.merge(before.variants);
    tuning_.settings.merge(before.settings);
    return tuned;
  }

 private:
  using Visit = std::function<void()>;

  void work_under(const decltype(Tuning::watch)& watch) {
    tuning_.watch = watch;
    work_();
    tuning_.watch = nullptr;
  }

  void find_sites() {
    Site* open = nullptr;
    work_under([&](const std::string& name, int count, int /*variant*/, const Visit& visit) {
      Site& site =
          sites_.try_emplace(name, Site{count, false, std::vector<double>(count, INFINITY)}).first->second;
      Site* outer = std::exchange(open, &site);
      if (outer != nullptr) outer->holds_others = true;
      visit();
      open = outer;
    });
  }

  // Waits around each visit, so that a fault is laid at the right door. It warms the variants up too.
  void try_out() {
    work_under([&](const std::string& name, int /*count*/, int variant, const Visit& visit) {
      device_.synchronize();
      trials_.attempt(name, variant, [&] {
        visit();
        device_.synchronize();
      });
    });
  }

  std::map<std::string, double> seconds_by_site() {
    std::vector<std::pair<std::string, std::function<double()>>> visits;
    work_under([&](const std::string& name, int /*count*/, int /*variant*/, const Visit& visit) {
      std::function<double()> seconds = device_.time(visit);
      visits.emplace_back(name, std::move(seconds));
    });
    std::map<std::string, double> totals;
    for (const auto& [name, seconds] : visits) totals[name] += seconds();
    return totals;
  }

  // Each run has one variant at all these sites. The variants take turns, so that a card which slows down as
  // it warms up favours none.
  void time_variants(const std::vector<std::string>& names) {
    int most = 0;
    for (const std::string& name : names) most = std::max(most, sites_[name].count);
    for (int round = 0; round <= kRounds; ++round) {
      for (int variant = 0; variant < most; ++variant) {
        for (const std::string& name : names)
          tuning_.variants[name] =
              variant < sites_[name].count && !trials_.has_failed(name, variant) ? variant : 0;
        if (round == 0) {
          try_out();
          continue;
        }
        std::map<std::string, double> seconds = seconds_by_site();
        for (const std::string& name : names) {
          if (tuning_.variants[name] != variant) continue;
          double& least = sites_[name].seconds[variant];
          least = std::min(least, seconds[name]);
        }
      }
    }
  }

  int fastest(const std::string& name) {
    const std::vector<double>& seconds = sites_[name].seconds;
    const auto least = std::ranges::min_element(seconds);
    return *least <= (1 - kLeastGain) * seconds[0] ? static_cast<int>(least - seconds.begin()) : 0;
  }

  // The winners are checked together, and only if that fails one by one.
  void choose_winners(const std::vector<std::string>& names) {
    for (const std::string& name : names) tuning_.variants[name] = fastest(name);
    if (names.empty() || flaw().empty()) return;
    for (const std::string& name : names) tuning_.variants[name] = 0;
    for (const std::string& name : names) {
      for (int& variant = tuning_.variants[name]; (variant = fastest(name)) != 0;) {
        const std::string found = flaw();
        if (found.empty()) break;
        notice_(concat("variant ", variant, " of ", name, " is left out: it ", found));
        sites_[name].seconds[variant] = INFINITY;
      }
    }
  }

  // Of the present tuning's results, or empty.
  std::string flaw() {
    size_t hashes[2] = {};
    for (size_t& hash : hashes) {
      work_();
      for (size_t i = 0; i < results_.size(); ++i) {
        const std::vector<float> got = read<float>(results_[i]);
        double squares = 0, squared_errors = 0;
        for (size_t j = 0; j < got.size(); ++j) {
          const double wanted = expected_[i][j];
          squares += wanted * wanted;
          squared_errors += (got[j] - wanted) * (got[j] - wanted);
        }
        if (!(std::sqrt(squared_errors) <= kBf16Tolerance * std::sqrt(squares)))
          return "disagrees with the default";
        hash = 31 * hash + std::hash<std::string_view>()(
                               {reinterpret_cast<const char*>(got.data()), sizeof(float) * got.size()});
      }
    }
    return hashes[0] == hashes[1] ? "" : "gives other bits each time";
  }

  Device& device_;
  Tuning& tuning_;
  const std::function<void()>& work_;
  const std::vector<Tensor>& results_;
  Trials& trials_;
  const Notice& notice_;
  std::map<std::string, Site> sites_;
  std::vector<std::vector<float>> expected_;
};

// A matrix that starts at zero would keep the gradient from all that lies before it, and so hide a wrong one.
void fill_zero_matrices(Parameters& parameters) {
  constexpr float kSpread = 0.02f;
  const Stream stream = random_stream(0, Purpose::kCheck);
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.group != Group::kMatrices || entry.init.spread != 0 || !entry.init.values.empty()) continue;
    std::vector<float> values(entry.rows * entry.cols);
    for (size_t i = 0; i < values.size(); ++i) values[i] = kSpread * (2 * stream.uniform(0, 0, i) - 1);
    parameters.set(entry, values);
  }
}

}  // namespace

int Trials::run(const std::function<int(Trials&)>& body, const Notice& notice) {
  void* page = mmap(nullptr, sizeof(Current), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  expect(page != MAP_FAILED, "cannot share memory with a child process");
  const std::shared_ptr<void> mapping(page, [](void* start) { munmap(start, sizeof(Current)); });
  Trials trials;
  Current& current = *(trials.current_ = static_cast<Current*>(page));
  for (;; current = {}) {
    std::fflush(nullptr);
    pid_t child = fork();
    expect(child >= 0, "cannot start a child process");
    if (child == 0) return body(trials);
    const int status = wait_for(child);
    if (current.variant == 0) {
      expect(WIFEXITED(status), "the child process ended with signal ", WTERMSIG(status));
      return WEXITSTATUS(status);
    }
    notice(concat("variant ", current.variant, " of ", current.site, " is left out: it failed"));
    trials.failed_.emplace(current.site, current.variant);
  }
}

void Trials::attempt(const std::string& site, int variant, const std::function<void()>& work) {
  if (variant == 0) return work();
  expect(site.size() < sizeof current_->site, "the name of site ", site, " is too long");
  const Current outer = std::exchange(*current_, {{}, variant});
  std::ranges::copy(site, current_->site);
  work();
  *current_ = outer;
}

std::vector<TunedSite> tune(Device& device, const std::function<void()>& work,
                            const std::vector<Tensor>& results, Trials& trials, const Notice& notice) {
  return Tuner(device, work, results, trials, notice).run();
}

std::vector<TunedSite> tune_training(Device& device, const Workload& workload, Trials& trials,
                                     const Notice& notice) {
  const TrainConfig& config = workload.recipe.train;
  const std::unique_ptr<Model> model = make_model(device, workload.recipe.model, workload.text);
  Parameters& parameters = model->parameters();
  parameters.allocate(device, training_type(config.precision, device), true);
  parameters.initialise(config.seed);
  fill_zero_matrices(parameters);
  std::vector<Tensor> gradients;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.group == Group::kMatrices || entry.group == Group::kVectors)
      gradients.push_back(Parameters::part(parameters.gradients(), entry));
  }

  // By the middle of a run, whatever fades in has done so.
  Step step{static_cast<uint64_t>(config.seed), config.steps / 2, config.rows_per_micro_batch()};
  std::vector<NumberedExample> examples;
  for (int32_t i = 0; i < step.examples; ++i) {
    examples.push_back({workload.rows->at(scheduled_row(config, workload.rows->size(), 0, i)), i});
    step.tokens += examples.back().shape.target;
  }
  const Tensor losses = zeros(device, 1, std::ssize(model->loss_terms()));
  const auto micro_batch = [&] {
    parameters.forget_gradients();
    Tape tape;
    model->add_losses(examples, step, losses);
    tape.backward();
    parameters.settle_gradients({0, parameters.gradients().cols()});
  };
  return tune(device, micro_batch, gradients, trials, notice);
}

}  // namespace dlm
