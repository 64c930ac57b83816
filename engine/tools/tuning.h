#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

namespace dlm {

// A site is a place in a device's host code that can do its work in several ways, of which only a timing
// shows the fastest. Each way may give other bits, so nothing is timed here: a table says which to take.
struct Tuning {
  // Variant 0 is the default, and is taken wherever a site has no variant of the number that is asked for.
  std::map<std::string, int> variants;  // by site
  int elsewhere = 0;
  // By site and variant: what a library chose for it when it was first asked, as text.
  std::map<std::pair<std::string, int>, std::string> settings;

  // For `dlm tune`. If set, it is told of each visit to a site, and must call `work` once.
  std::function<void(const std::string& site, int count, int variant, const std::function<void()>& work)>
      watch;

  static std::shared_ptr<Tuning> everywhere(int variant) {
    return std::make_shared<Tuning>(Tuning{.elsewhere = variant});
  }
};

}  // namespace dlm
