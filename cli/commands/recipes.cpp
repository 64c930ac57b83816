#include <fmt/format.h>

#include "cli/command.h"
#include "cli/terminal.h"
#include "train/recipe/recipe.h"

namespace dlm {
namespace {

class RecipesCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("recipe", name_, "Print this recipe with every key filled in");
    flags.add("--keys", keys_, "Describe every key, with its default");
  }

  int run() override {
    if (keys_ && !name_.empty()) throw InputError("give a recipe or --keys, not both");
    if (keys_ || !name_.empty()) {
      print_part(keys_ ? describe_keys() : Recipe::load(name_).to_toml());
      return 0;
    }
    for (const BuiltInRecipe& recipe : built_in_recipes()) {
      const std::string_view text = recipe.text;  // which starts with "# " and its summary
      print_result(fmt::format("{:14} {}", recipe.name, text.substr(2, text.find('\n') - 2)));
    }
    return 0;
  }

 private:
  std::string name_;
  bool keys_ = false;
};

const bool registered =
    add_command<RecipesCommand>({"recipes", "List the built-in recipes, print one, or describe the keys",
                                 "dlm recipes clock-tiny > mine.toml"});

}  // namespace
}  // namespace dlm
