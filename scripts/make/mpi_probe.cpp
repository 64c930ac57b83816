// The build compiles and links this to see whether MPI works. It is never run.

#include <mpi.h>

int main() {
  MPI_Request request;
  return MPI_Ibarrier(MPI_COMM_WORLD, &request);
}
