#include <CLI/CLI.hpp>
#include <exception>
#include <map>

#include "cli/command.h"
#include "cli/terminal.h"
#include "engine/error.h"
#include "version.h"

namespace dlm {
namespace {

struct Entry {
  CommandHelp help;
  Command* command;
};

std::map<std::string, Entry>& commands() {
  static std::map<std::string, Entry> by_name;
  return by_name;
}

void expect_command(const std::string& given) {
  if (commands().contains(given)) return;
  std::string names;
  for (const auto& [name, entry] : commands()) names += concat(names.empty() ? "" : ", ", name);
  throw InputError(concat("no command is called ", given, "; there are ", names, " (see --help)"));
}

template <class T>
CLI::Option* bind(CLI::App& app, const std::string& name, T& value, const std::string& help) {
  return app.add_option(name, value, help);
}

template <class T>
CLI::Option* bind(CLI::App& app, const std::string& name, std::optional<T>& value, const std::string& help) {
  return app.add_option_function<T>(
      name, [&value](const T& given) { value = given; }, help);
}

CLI::Option* bind(CLI::App& app, const std::string& name, bool& value, const std::string& help) {
  return app.add_flag(name, value, help);
}

}  // namespace

template <class T>
void Flags::add(const std::string& name, T& value, const std::string& help, Need need) {
  dlm::bind(app_, name, value, help)->required(need == kRequired);
}

template <class T>
void Flags::add_count(const std::string& name, T& value, int64_t least, int64_t most,
                      const std::string& help) {
  dlm::bind(app_, name, value, help)->check(CLI::Range(least, most).description(""));
}

void Flags::add_choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
                       const std::string& help) {
  app_.add_option(name, value, help)->check(CLI::IsMember(choices));
}

void Flags::add_repeated(const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app_.add_option(name, values, help)->allow_extra_args(false);
}

using Text = const std::string&;
template void Flags::add(Text, bool&, Text, Need);
template void Flags::add(Text, double&, Text, Need);
template void Flags::add(Text, std::string&, Text, Need);
template void Flags::add(Text, std::vector<std::string>&, Text, Need);
template void Flags::add(Text, std::optional<double>&, Text, Need);
template void Flags::add(Text, std::optional<std::string>&, Text, Need);
template void Flags::add_count(Text, int64_t&, int64_t, int64_t, Text);
template void Flags::add_count(Text, std::optional<int64_t>&, int64_t, int64_t, Text);

void Command::refuse(const std::vector<std::string>& flags, const std::string& reason) const {
  for (const std::string& flag : flags) {
    if (parsed_->count(flag) > 0) throw InputError(concat(flag, " ", reason));
  }
}

bool add_command(const CommandHelp& help, Command& command) {
  return commands().emplace(help.name, Entry{help, &command}).second;
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Trains, samples and scores diffusion language models.", "dlm");
  app.set_version_flag("--version", "dlm " DLM_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "Example:\n  dlm train clock-tiny --out run --minutes 3\n  dlm eval run --examples 4\n\n"
      "Each command has its own --help.");
  for (const auto& [name, entry] : commands()) {
    CLI::App* subcommand = app.add_subcommand(name, entry.help.summary);
    subcommand->footer(concat("Example:\n  ", entry.help.example));
    Flags flags(*subcommand);
    entry.command->declare(flags);
    entry.command->parsed_ = subcommand;
  }
  if (argc > 1 && argv[1][0] != '-') expect_command(argv[1]);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw InputError(concat(error.what(), " (see --help)"));
  }
  if (app.get_subcommands().empty()) {
    print_result(app.help());
    return 0;
  }
  return commands().at(app.get_subcommands().front()->get_name()).command->run();
}

}  // namespace dlm

int main(int argc, char** argv) {
  try {
    return dlm::run_command_line(argc, argv);
  } catch (const dlm::InputError& error) {
    dlm::print_notice(dlm::concat("dlm: ", error.what()));
    return 2;
  } catch (const std::exception& error) {
    dlm::print_notice(dlm::concat("dlm: ", error.what()));
    return 1;
  }
}
