#pragma once

#include <bitset>

#include "engine/ranks/ranks.h"

// How a process finds its job and its device. A job is never destroyed, since its watchdog never stops.
namespace dlm {

// The job that mpirun or srun started, not yet joined. Without either, this process alone: MPI is not
// touched.
Ranks& launched_ranks();

// Makes `count` ranks of this process, which becomes rank 0, and returns in each. Call it before any thread
// or device has been started.
Ranks& fork_ranks(int count);

// The device that this rank should open for `name`: of a numbered kind, the usable one that matches its place
// on its machine. With `needs_gpu` there must be such a device for each rank.
std::string device_for_rank(const std::string& name, const Ranks& ranks, bool needs_gpu);

// Gives this rank its share of the cores and of the CPU quota that it has in common with other ranks.
void share_cores(Ranks& ranks);
// That share of `cores`, where the ranks of a machine may run on `local` and together use `quota` cores.
using CoreSet = std::bitset<1024>;
int threads_of_rank(int cores, const CoreSet& own, const std::vector<CoreSet>& local, int quota);

// For engine/ranks/mpi/, if it is built.
bool set_mpi_ranks(Ranks* (*make)(int rank, int count));

}  // namespace dlm
