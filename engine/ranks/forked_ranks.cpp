// Ranks on one machine with no launcher. Rank 0 is the others' parent, and does a launcher's work beside its
// own.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>

#include "engine/ranks/launch.h"
#include "engine/ranks/mailboxes.h"

namespace dlm {
namespace {

class ForkedRanks : public Ranks {
 public:
  ForkedRanks(void* shared, int rank, int count, pid_t leader, std::map<int, pid_t> children)
      : Ranks(rank, count),
        mailboxes_(shared, rank, count),
        leader_(leader),
        children_(std::move(children)) {}

 private:
  void all_gather(const void* mine, void* all, size_t bytes) override {
    mailboxes_.all_gather(mine, all, bytes);
  }

  // Rank 0 goes last, so the others can take its end for a failure.
  void disconnect() override {
    for (int64_t looks = 0; has_children(); ++looks) back_off(looks);
  }

  bool has_children() {
    const std::lock_guard lock(mutex_);
    return !children_.empty();
  }

  void patrol() override {
    if (!leads() && getppid() != leader_) abandon(1, "rank 0 has died");
    const std::lock_guard lock(mutex_);
    for (const auto& [child, process] : std::map(children_)) {
      int status = 0;
      if (waitpid(process, &status, WNOHANG) == 0) continue;
      children_.erase(child);
      if (WIFSIGNALED(status)) abandon(1, concat("rank ", child, " has died of signal ", WTERMSIG(status)));
      if (WEXITSTATUS(status) != 0) abandon(WEXITSTATUS(status), concat("rank ", child, " has failed"));
    }
  }

  void end_others() override {
    // A stopped parent would never see that its child has gone.
    if (getppid() == leader_) kill(leader_, SIGCONT);
    const std::lock_guard lock(mutex_);
    for (const auto& [child, process] : children_) kill(process, SIGKILL);
  }

  Mailboxes mailboxes_;
  pid_t leader_;
  std::recursive_mutex mutex_;
  std::map<int, pid_t> children_;  // those not yet waited for, by rank
};

}  // namespace

Ranks& fork_ranks(int count) {
  if (count == 1) return Ranks::alone();
  void* shared =
      mmap(nullptr, Mailboxes::bytes_for(count), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  expect(shared != MAP_FAILED, "cannot share memory between ranks: ", std::strerror(errno));
  const pid_t leader = getpid();
  std::map<int, pid_t> children;
  for (int rank = 1; rank < count; ++rank) {
    const pid_t child = fork();
    if (child == 0) return *new ForkedRanks(shared, rank, count, leader, {});
    expect(child > 0, "cannot start rank ", rank, ": ", std::strerror(errno));
    children[rank] = child;
  }
  return *new ForkedRanks(shared, 0, count, leader, std::move(children));
}

}  // namespace dlm
