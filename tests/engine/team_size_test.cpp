#include "engine/cpu/team_size.h"

#include <filesystem>
#include <utility>

#include "engine/ranks/launch.h"
#include "tests/catch.h"
#include "tests/scratch_folder.h"

namespace dlm {
namespace {

// Runs on a machine with so many free cores, and gives the share of the time that the team had that size.
double share_at_best_size(TeamSize& team, double& now, double seconds, int free_cores) {
  constexpr double kTick = 0.001;
  double queued = 0, fitted = 0;
  for (const double end = now + seconds; now < end;) {
    now += kTick;
    queued += kTick * (0.05 + 0.6 * std::max(0, team.size() - free_cores));
    fitted += team.size() == free_cores ? kTick : 0;
    if (team.is_due(now)) team.review(now, std::exchange(queued, 0));
  }
  return fitted / seconds;
}

TEST_CASE("a team of threads gives up the cores that are taken, and takes them back") {
  const auto [cores, left] = GENERATE(std::pair(2, 1), std::pair(16, 13), std::pair(16, 1));
  TeamSize team(cores);
  double now = 1000;
  CHECK(share_at_best_size(team, now, 10, cores) > 0.999);
  CHECK(share_at_best_size(team, now, 60, left) > 0.9);
  CHECK(share_at_best_size(team, now, 60, cores) > 0.95);
}

TEST_CASE("the default number of threads obeys a container's CPU quota") {
  const ScratchFolder folder;
  const auto threads_with = [&](const char* file, const char* text) {
    folder.write(file, text);
    return within_cpu_quota(8, folder / "");
  };
  CHECK(within_cpu_quota(8, folder / "") == 8);
  CHECK(threads_with("cpu.max", "150000 100000\n") == 2);
  CHECK(threads_with("cpu.max", "1600000 100000\n") == 8);
  CHECK(threads_with("cpu.max", "max 100000\n") == 8);
  std::filesystem::create_directory(folder / "cpu");
  CHECK(threads_with("cpu/cpu.cfs_period_us", "100000\n") == 8);
  CHECK(threads_with("cpu/cpu.cfs_quota_us", "50000\n") == 1);
  CHECK(threads_with("cpu/cpu.cfs_quota_us", "-1\n") == 8);
}

TEST_CASE("ranks divide the cores and the quota that they have in common") {
  const CoreSet low = 0xff, high = 0xff00;
  CHECK(threads_of_rank(8, low, {low, low, low, low}, 1000) == 2);    // one cpuset
  CHECK(threads_of_rank(8, low, {low, high}, 1000) == 8);             // bound to cores
  CHECK(threads_of_rank(8, low, {low, low, high, high}, 1000) == 4);  // bound to sockets
  CHECK(threads_of_rank(8, low, {low, high}, 6) == 3);
  CHECK(threads_of_rank(8, low, {low, low, low}, 2) == 1);
}

}  // namespace
}  // namespace dlm
