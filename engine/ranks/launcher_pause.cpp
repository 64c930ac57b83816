#include "engine/ranks/launcher_pause.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>

namespace dlm {
namespace {

std::atomic<const LauncherPause*> armed = nullptr;

// A process of its own, so that the launcher goes on even if the rank is killed.
[[noreturn]] void resume_when_closed(int lifeline, pid_t launcher) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, nullptr);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) close(stream);
  char paused = 0;
  while (read(lifeline, &paused, 1) > 0) {
  }
  if (paused != 0) kill(launcher, SIGCONT);
  std::_Exit(0);
}

}  // namespace

LauncherPause::LauncherPause() {
  // Open MPI makes each of its children the leader of a process group.
  if (std::getenv("OMPI_COMM_WORLD_RANK") == nullptr || getpgrp() != getpid()) return;
  launcher_ = getppid();
  int ends[2];
  guardian_ = pipe(ends) == 0 ? fork() : -1;
  expect(guardian_ >= 0, "cannot start a process: ", std::strerror(errno));
  close(ends[guardian_ == 0 ? 1 : 0]);
  if (guardian_ == 0) resume_when_closed(ends[0], launcher_);
  lifeline_ = ends[1];
  fcntl(lifeline_, F_SETFD, FD_CLOEXEC);
}

LauncherPause::~LauncherPause() {
  armed = nullptr;
  if (guardian_ == 0) return;
  close(lifeline_);
  waitpid(guardian_, nullptr, 0);
}

void LauncherPause::arm(Ranks& ranks) {
  neighbours_ = ranks.gather_local<int>(getpid());
  if (guardian_ > 0) armed = this;
}

// The launcher also sends SIGTERM because a rank has died, and then no step can be finished.
void LauncherPause::pause() const {
  if (std::ranges::any_of(neighbours_, [](int process) { return kill(process, 0) != 0; })) return;
  if (getppid() == launcher_ && write(lifeline_, "p", 1) == 1) kill(launcher_, SIGSTOP);
}

void pause_launcher() {
  const int interrupted = errno;
  if (const LauncherPause* pause = armed) pause->pause();
  errno = interrupted;
}

}  // namespace dlm
