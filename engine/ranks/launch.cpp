#include "engine/ranks/launch.h"

#include <fcntl.h>
#include <omp.h>
#include <sched.h>
#include <unistd.h>

#include <cctype>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "engine/cpu/team_size.h"

namespace dlm {
namespace {

Ranks* (*make_mpi_ranks)(int rank, int count) = nullptr;

struct Launcher {
  const char *rank, *count;  // its environment variables
};
// Slurm's come last, because mpirun may itself run under Slurm.
constexpr Launcher kLaunchers[] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                   {"PMI_RANK", "PMI_SIZE"},
                                   {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};

// The shell of `srun -n 4 --pty bash` hands its task's variables to each command typed there, and the other
// tasks run no such command. What a launcher starts from that shell has no terminal.
bool is_typed_in_a_task() {
  const char* task = std::getenv("SLURM_TASK_PID");
  if (std::getenv("SLURM_PTY_PORT") == nullptr || std::getenv("OMPI_COMM_WORLD_RANK") != nullptr ||
      (task != nullptr && std::atoi(task) == getpid())) {
    return false;
  }
  const int terminal = open("/dev/tty", O_RDONLY);
  return terminal >= 0 && close(terminal) == 0;
}

}  // namespace

bool set_mpi_ranks(Ranks* (*make)(int rank, int count)) {
  make_mpi_ranks = make;
  return true;
}

Ranks& launched_ranks() {
  for (const Launcher& launcher : kLaunchers) {
    const char *rank = std::getenv(launcher.rank), *count = std::getenv(launcher.count);
    if (rank == nullptr || count == nullptr) continue;
    if (std::atoi(count) <= 1 || is_typed_in_a_task()) break;
    if (make_mpi_ranks == nullptr) {
      throw InputError(
          concat(launcher.count, " is ", count,
                 ", but this build has no MPI; rebuild with it, or unset that to run as one process"));
    }
    return *make_mpi_ranks(std::atoi(rank), std::atoi(count));
  }
  return Ranks::alone();
}

int threads_of_rank(int cores, const CoreSet& own, const std::vector<CoreSet>& local, int quota) {
  const auto sharing =
      std::ranges::count_if(local, [&own](const CoreSet& other) { return (other & own).any(); });
  return std::max<int>(1, std::min<int64_t>(cores / sharing, quota / std::ssize(local)));
}

void share_cores(Ranks& ranks) {
  CoreSet own = ~CoreSet();
#ifdef __linux__
  sched_getaffinity(0, sizeof own, reinterpret_cast<cpu_set_t*>(&own));
#endif
  const int share =
      threads_of_rank(omp_get_num_procs(), own, ranks.gather_local(own), within_cpu_quota(INT32_MAX));
  if (ranks.local_count() > 1) omp_set_num_threads(std::min(share, omp_get_max_threads()));
}

std::string device_for_rank(const std::string& name, const Ranks& ranks, bool needs_gpu) {
  if (ranks.count() == 1 && !needs_gpu) return name;
  if (name.find(':') != std::string::npos) {
    if (needs_gpu) throw InputError(concat("--gpus numbers the devices itself; leave out --device ", name));
    return name;
  }
  const char* kernels = open_device(name, {.shape_only = true})->kernels();
  const std::string prefix = std::string(kernels, std::strcspn(kernels, ":")) + ":";
  std::vector<std::string> gpus;
  for (const DeviceListing& device : list_devices()) {
    if (device.usable && device.name.starts_with(prefix) && std::isdigit(device.name[prefix.size()]) != 0)
      gpus.push_back(device.name);
  }
  // A launcher may show each rank its own GPU and no other. Ranks that sum gradients check that it has.
  if (gpus.size() <= 1 && !needs_gpu) return name;
  if (std::cmp_less(gpus.size(), ranks.local_count())) {
    throw InputError(concat("each rank needs a GPU of its own, and this machine has ", gpus.size(), " for ",
                            ranks.local_count(),
                            gpus.empty() ? "; ranks on CPUs are started by mpirun" : ""));
  }
  return gpus[ranks.local_rank()];
}

}  // namespace dlm
