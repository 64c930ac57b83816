#include "data/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <sstream>

#include "engine/error.h"

extern char** environ;

namespace dlm {

ChildProcess::ChildProcess(std::vector<std::string> arguments, int input, std::string variable) {
  std::vector<char*> words(arguments.size() + 1), environment;
  for (size_t i = 0; i < arguments.size(); ++i) words[i] = arguments[i].data();
  if (!variable.empty()) environment.push_back(variable.data());  // of two with one name, the first counts
  for (char** entry = environ; *entry != nullptr; ++entry) environment.push_back(*entry);
  environment.push_back(nullptr);

  int ends[2];
  if (pipe(ends) != 0) throw Error(concat("cannot start ", arguments[0], ": ", std::strerror(errno)));
  output_ = fdopen(ends[0], "r");
  posix_spawn_file_actions_t streams;
  posix_spawn_file_actions_init(&streams);
  posix_spawn_file_actions_addclose(&streams, ends[0]);
  if (input >= 0) posix_spawn_file_actions_adddup2(&streams, input, STDIN_FILENO);
  if (input < 0) posix_spawn_file_actions_addopen(&streams, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&streams, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&streams, errors_.descriptor(), STDERR_FILENO);
  if (posix_spawnp(&process_, words[0], &streams, nullptr, words.data(), environment.data()) != 0)
    process_ = 0;
  posix_spawn_file_actions_destroy(&streams);
  close(ends[1]);
}

ChildProcess::~ChildProcess() {
  std::fclose(output_);
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  wait();
}

int ChildProcess::wait() {
  int status = -1;
  while (waitpid(process_, &status, 0) < 0 && errno == EINTR) {
  }
  process_ = 0;
  return status;
}

std::optional<std::string> ChildProcess::failure() {
  constexpr size_t kLongestLog = 1 << 16, kLongestLine = 400;
  if (wait() == 0) return std::nullopt;
  std::string log(kLongestLog, 0), complaint = "it stopped without a message";
  log.resize(errors_.reader()(log.data(), log.size()));
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("Error") != std::string::npos) complaint = line.substr(0, kLongestLine);
  }
  return complaint;
}

}  // namespace dlm
