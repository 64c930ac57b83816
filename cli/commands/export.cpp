#include "train/transformers/export.h"
#include "cli/command.h"
#include "cli/terminal.h"

namespace dlm {
namespace {

class ExportCommand : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("run", path_, "A folder that dlm train wrote", Flags::kRequired);
    flags.add("--out", out_, "The new folder", Flags::kRequired);
    flags.add_choice("--format", format_, {"dlm", "transformers"}, "The program that is to open it");
    flags.add("--weights", weights_, "ema (the default), or best: the average at the best validation");
  }

  int run() override {
    const bool is_ours = format_ == "dlm";
    (is_ours ? export_run : export_to_transformers)(RunFolder(path_), weights_, out_);
    print_notice(concat("wrote ", out_, is_ours ? "; to see what it writes: dlm sample " + out_ : ""));
    return 0;
  }

 private:
  std::string path_, out_, weights_ = "ema", format_ = "dlm";
};

const bool registered = add_command<ExportCommand>(
    {"export", "Copy a run into a small folder to hand on", "dlm export run --out model"});

}  // namespace
}  // namespace dlm
