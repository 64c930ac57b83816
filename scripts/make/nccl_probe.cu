// The build compiles and links this to see whether NCCL works. It is never run.

#include <nccl.h>

int main() { return ncclCommAbort(nullptr); }
