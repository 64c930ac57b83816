// Ranks that mpirun or srun started, and the sums of CPUs. A call that fails ends the job, as MPI's default
// is.

#include <mpi.h>

#include <climits>
#include <cstdlib>
#include <utility>

#include "engine/ranks/launch.h"
#include "engine/tools/build_facts.h"

namespace dlm {
namespace {

// MPI's own waits spin, which takes the core from the very rank that is late.
void await(MPI_Request request) {
  int done = 0;
  for (int64_t looks = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), done == 0; ++looks) back_off(looks);
}

void meet() {
  MPI_Request request;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  await(request);
}

class MpiRanks : public Ranks {
 public:
  MpiRanks(int rank, int count) : Ranks(rank, count) {}

 private:
  void connect() override {
    int threading = 0, found_rank = 0, found_count = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &found_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &found_count);
    if (found_rank != rank() || found_count != count()) {
      throw InputError(
          concat("the launcher started ", count(), " ranks, but MPI sees ", found_count,
                 "; use the mpirun of this build's MPI, or srun --mpi=pmix; in a shell that srun "
                 "started, unset SLURM_STEP_NUM_TASKS to run as one process"));
    }
  }

  void disconnect() override {
    meet();
    MPI_Finalize();
  }

  void all_gather(const void* mine, void* all, size_t bytes) override {
    expect(bytes <= INT_MAX, "a message of ", bytes, " bytes is too long for MPI");
    const int size = static_cast<int>(bytes);
    MPI_Request request;
    MPI_Iallgather(mine, size, MPI_BYTE, all, size, MPI_BYTE, MPI_COMM_WORLD, &request);
    await(request);
  }
};

// The cores that would move the bytes are busy with the backward pass, so every sum waits for `finish`.
class MpiReducer : public Reducer {
 public:
  explicit MpiReducer(Ranks& ranks) : ranks_(ranks) {}

  void start(const View& values) override { started_.push_back(values); }

  void finish() override {
    constexpr int64_t kPiece = 1 << 20;  // elements: bounds MPI's own buffers, and fits its int counts
    const Ranks::Wait wait(ranks_, "the other ranks' gradients");
    meet();
    for (const View& values : std::exchange(started_, {})) {
      MPI_Datatype type = values.dtype == DType::kI64   ? MPI_INT64_T
                          : values.dtype == DType::kI32 ? MPI_INT32_T
                                                        : MPI_FLOAT;
      for (int64_t first = 0; first < values.cols; first += kPiece) {
        const View piece = values.col_range(first, std::min(kPiece, values.cols - first));
        MPI_Allreduce(MPI_IN_PLACE, piece.data, static_cast<int>(piece.cols), type, MPI_SUM, MPI_COMM_WORLD);
      }
    }
  }

 private:
  Ranks& ranks_;
  std::vector<View> started_;
};

Ranks* make_ranks(int rank, int count) {
  setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
  return new MpiRanks(rank, count);
}

std::unique_ptr<Reducer> make_reducer(Device& /*device*/, Ranks& ranks) {
  return std::make_unique<MpiReducer>(ranks);
}

std::string version() {
  char text[MPI_MAX_LIBRARY_VERSION_STRING];
  int length = 0;
  MPI_Get_library_version(text, &length);
  return {text, std::strcspn(text, ",\n")};
}

const bool registered =
    set_mpi_ranks(make_ranks) && add_reducer("cpu", make_reducer) && add_library("mpi", version);

}  // namespace
}  // namespace dlm
