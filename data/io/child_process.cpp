#include "data/io/files.h"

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
namespace {

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

int spawn(pid_t& process, std::vector<std::string> arguments, std::vector<std::string> environment,
          std::array<int, 3> streams) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int number = 0; number < 3; ++number) {
    if (streams[number] >= 0) posix_spawn_file_actions_adddup2(&actions, streams[number], number);
    if (streams[number] < 0) posix_spawn_file_actions_addopen(&actions, number, "/dev/null", O_RDWR, 0);
  }
  const int failure = posix_spawnp(&process, arguments[0].c_str(), &actions, nullptr,
                                   null_terminated(arguments).data(), null_terminated(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) process = 0;
  return failure;
}

int wait_for(pid_t& process) {
  int status = -1;
  while (process != 0 && waitpid(process, &status, 0) < 0 && errno == EINTR) {
  }
  process = 0;
  return status;
}

ChildProcess::ChildProcess(std::vector<std::string> arguments, int input, std::string variable) {
  std::vector<std::string> environment;
  if (!variable.empty())
    environment.push_back(std::move(variable));  // of two with one name, the first counts
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);

  int ends[2];
  if (pipe(ends) != 0) throw Error(concat("cannot start ", arguments[0], ": ", std::strerror(errno)));
  fcntl(ends[0], F_SETFD, FD_CLOEXEC);
  output_ = fdopen(ends[0], "r");
  spawn(process_, std::move(arguments), std::move(environment), {input, ends[1], errors_.descriptor()});
  close(ends[1]);
}

ChildProcess::~ChildProcess() {
  std::fclose(output_);
  if (process_ == 0) return;
  kill(process_, SIGKILL);
  wait_for(process_);
}

std::optional<std::string> ChildProcess::failure() {
  constexpr size_t kLongestLog = 1 << 16, kLongestLine = 400;
  if (wait_for(process_) == 0) return std::nullopt;
  std::string log(kLongestLog, 0), complaint = "it stopped without a message";
  log.resize(errors_.reader()(log.data(), log.size()));
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("Error") != std::string::npos) complaint = line.substr(0, kLongestLine);
  }
  return complaint;
}

}  // namespace dlm
