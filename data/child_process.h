#pragma once

#include <sys/types.h>

#include <array>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "data/spool.h"

namespace dlm {

// Starts a program on the PATH without a shell, and returns 0 or the error's number. `streams` are the
// descriptors of its standard input, output and error, where -1 is /dev/null.
int spawn(pid_t& process, std::vector<std::string> arguments, std::vector<std::string> environment,
          std::array<int, 3> streams);
// Returns its status, and sets `process` to 0.
int wait_for(pid_t& process);

// Such a program, whose output is read as it comes.
class ChildProcess {
 public:
  // `input` is the descriptor of its standard input; `variable`, as NAME=value, joins its environment.
  explicit ChildProcess(std::vector<std::string> arguments, int input = -1, std::string variable = "");
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  bool started() const { return process_ != 0; }
  size_t read(char* into, size_t size) { return std::fread(into, 1, size, output_); }
  // Waits for it. If it failed, gives the last line of its standard error that speaks of an error.
  std::optional<std::string> failure();

 private:
  Spool errors_;
  std::FILE* output_ = nullptr;
  pid_t process_ = 0;
};

}  // namespace dlm
