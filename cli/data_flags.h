#pragma once

#include "cli/command.h"
#include "train/recipe.h"

namespace dlm {

// --data, --source and --target, each of which overrides its recipe key when given.
class DataFlags {
 public:
  void declare(Flags& flags, const std::string& files_help) {
    flags.add("--data", files_, files_help);
    flags.add("--source", source_, "The column of a pair's input: a name, a number, or a+b for several");
    flags.add("--target", targets_, "The column of the text; several are alternatives");
  }

  bool has_files() const { return !files_.empty(); }
  bool any() const { return has_files() || source_ || !targets_.empty(); }

  void apply(DataOptions& options) const {
    if (has_files()) options.files = files_;
    if (source_) options.read.source = *source_;
    if (!targets_.empty()) options.read.targets = targets_;
  }

  void apply(Recipe& recipe) const {
    apply(recipe.data);
    if (source_) recipe.given["data.source"] = "--source";
    if (!targets_.empty()) recipe.given["data.target"] = "--target";
  }

 private:
  std::vector<std::string> files_, targets_;
  std::optional<std::string> source_;
};

}  // namespace dlm
