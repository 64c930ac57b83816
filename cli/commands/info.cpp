#include <fmt/format.h>

#include "cli/command.h"
#include "cli/terminal.h"
#include "data/io/json_line.h"
#include "engine/device.h"
#include "engine/tools/build_facts.h"
#include "version.h"

namespace dlm {
namespace {

class InfoCommand : public Command {
 public:
  void declare(Flags& flags) override { flags.add("--json", json_, "Print a JSON object for each device"); }

  int run() override {
    if (!json_) {
      print_result(concat("dlm " DLM_VERSION "\ndefault device: ",
                          open_device("auto", {.shape_only = true})->description(), "\n"));
    }
    for (const DeviceListing& device : list_devices()) {
      print_result(json_ ? JsonLine()
                               .text("device", device.name)
                               .boolean("usable", device.usable)
                               .text("description", device.description)
                               .str()
                         : fmt::format("{:16} {}{}", device.name,
                                       device.usable ? "" : "not usable: ", device.description));
    }
    if (json_) return 0;
    print_result("");
    for (const auto& [name, value] : build_facts())
      print_result(fmt::format("{:16} {}", name.substr(name.find('.') + 1), value));
    return 0;
  }

 private:
  bool json_ = false;
};

const bool registered =
    add_command<InfoCommand>({"info", "List the devices, and what this build is made of", "dlm info"});

}  // namespace
}  // namespace dlm
