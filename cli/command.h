#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace dlm {

// A command's flags. A name without dashes is positional. Only command.cpp pays for compiling CLI11.
class Flags {
 public:
  enum Need { kOptional, kRequired };
  explicit Flags(CLI::App& app) : app_(app) {}

  // T: bool (a switch), std::string, std::vector<std::string>, double, or std::optional of a string or a
  // double.
  template <class T>
  void add(const std::string& name, T& value, const std::string& help, Need need = kOptional);
  // An integer that must lie in [least, most]. T: int64_t or std::optional<int64_t>.
  template <class T>
  void add_count(const std::string& name, T& value, int64_t least, int64_t most, const std::string& help);
  // One of a few words, which the help lists. A `value` that starts out empty tells whether the flag was
  // given.
  void add_choice(const std::string& name, std::string& value, const std::vector<std::string>& choices,
                  const std::string& help);
  // One value each time the flag is given.
  void add_repeated(const std::string& name, std::vector<std::string>& values, const std::string& help);

 private:
  CLI::App& app_;
};

// A subcommand of dlm. Each file in cli/ registers its own with `add_command`.
class Command {
 public:
  virtual ~Command() = default;
  virtual void declare(Flags& flags) = 0;
  virtual int run() = 0;  // returns the exit status

 protected:
  // Throws "FLAG `reason`" if one of these flags was given.
  void refuse(const std::vector<std::string>& flags, const std::string& reason) const;

 private:
  friend int run_command_line(int argc, char** argv);
  const CLI::App* parsed_ = nullptr;
};

struct CommandHelp {
  const char *name, *summary, *example;
};

bool add_command(const CommandHelp& help, Command& command);

template <class Derived>
bool add_command(const CommandHelp& help) {
  static Derived command;
  return add_command(help, command);
}

int run_command_line(int argc, char** argv);

}  // namespace dlm
