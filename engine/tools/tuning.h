#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace dlm {

// A site is a place in a device's host code that can do its work in several ways, of which only a timing
// shows the fastest. Each way may give other bits, so nothing is timed here: a table says which to take.
struct Tuning {
  // Variant 0 is the default, and is taken wherever a site has no variant of the number that is asked for.
  std::map<std::string, int> variants;  // by site
  int elsewhere = 0;
  // What a library chose for a site's variant when it was first asked.
  using Setting = std::vector<uint64_t>;
  std::map<std::string, Setting> settings;

  std::string table;  // the text that all this was read from, if any

  // For `dlm tune`. If set, it is told of each visit to a site, and must call `work` once.
  std::function<void(const std::string& site, int count, int variant, const std::function<void()>& work)>
      watch;

  // Calls work(variant), for a site that has `count`.
  void choose(const std::string& site, int count, const std::function<void(int)>& work) const {
    const int wanted = variants.contains(site) ? variants.at(site) : elsewhere;
    const int variant = wanted < count ? wanted : 0;
    watch ? watch(site, count, variant, [&] { work(variant); }) : work(variant);
  }

  static std::shared_ptr<Tuning> everywhere(int variant) {
    return std::make_shared<Tuning>(Tuning{.elsewhere = variant});
  }
};

}  // namespace dlm
