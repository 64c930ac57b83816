#pragma once

#include <set>

#include "train/tools/workload.h"

// Times the variants of every site that a micro-batch visits, and keeps the winners. See docs/tuning.md.
namespace dlm {

// A fault on a GPU ends its process's use of it, so variants are tried in a child process.
class Trials {
 public:
  // Runs `body` in a child, and again in another for as long as one ends inside a trial, which is then
  // left out. It returns body's status in the parent, and in each child too. Call it before any thread or
  // device has been started.
  static int run(const std::function<int(Trials&)>& body, const Notice& notice);

  bool has_failed(const std::string& site, int variant) const { return failed_.contains({site, variant}); }
  // `work` must wait for the device.
  void attempt(const std::string& site, int variant, const std::function<void()>& work);

 private:
  struct Current {
    char site[256];
    int variant;  // 0 outside any trial
  };

  Current* current_ = nullptr;  // shared with the parent
  std::set<std::pair<std::string, int>> failed_;
};

struct TunedSite {
  std::string site;
  int variant = 0;
  double seconds = 0, tuned_seconds = 0;  // of all its visits: with variant 0, and with the one that was kept
};

// `work` visits the sites, and leaves `results`. Afterwards the device's tuning has the winners, and what it
// had before for other sites.
std::vector<TunedSite> tune(Device& device, const std::function<void()>& work,
                            const std::vector<Tensor>& results, Trials& trials, const Notice& notice);

// The work is the forward and backward pass of one micro-batch, and the results are its gradients.
std::vector<TunedSite> tune_training(Device& device, const Workload& workload, Trials& trials,
                                     const Notice& notice);

}  // namespace dlm
