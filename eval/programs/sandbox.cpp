// Starts sandbox_runner.py, which forks once for each program. Python must open files to start, so the
// system-call filter is built here, where the numbers are known, and installed there, after the fork.
#include "eval/programs/programs.h"

#include <fmt/format.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <span>

#include "data/io/files.h"
#include "data/readers/text_stream.h"
#include "engine/error.h"

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>
#define DLM_HAS_SECCOMP
#endif

namespace dlm {
namespace {

constexpr const char* kRunnerSource =
#include "sandbox_runner.h"
    ;

std::string hexadecimal(std::span<const std::byte> bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", static_cast<int>(byte));
  return text;
}

// A seccomp program, in hexadecimal, under which every call fails but those that manage memory, read the
// clock, write to a descriptor that is already open, or exit. Empty where there is no seccomp.
std::string system_call_filter() {
#ifdef DLM_HAS_SECCOMP
#ifdef __x86_64__
  constexpr uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#else
  constexpr uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#endif
  std::vector<sock_filter> filter = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0),  // another ABI numbers its calls differently
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr))};
  for (const uint32_t call : {SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_futex, SYS_clock_gettime,
                              SYS_gettimeofday, SYS_write, SYS_exit, SYS_exit_group}) {
    filter.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1));
    filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
  }
  filter.push_back(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM));
  return hexadecimal(std::as_bytes(std::span(filter)));
#else
  return "";
#endif
}

// Only what Python may need to start: a program has no business with the user's other variables.
std::vector<std::string> bare_environment() {
  std::vector<std::string> variables;
  for (const char* name : {"PATH", "HOME", "LD_LIBRARY_PATH"}) {
    if (const char* value = std::getenv(name)) variables.push_back(concat(name, "=", value));
  }
  return variables;
}

ProgramResult parse_result(const std::string& line) {
  const size_t space = line.find(' ');
  const std::string kind = line.substr(0, space), rest = line.substr(space + 1);
  if (kind == "value") return {.value = std::strtod(rest.c_str(), nullptr)};
  return {.failure = rest, .timed_out = kind == "timeout"};
}

// One interpreter at work on a list of programs. Its streams are files, so neither side waits for the other.
class Runner {
 public:
  Runner(std::span<const std::string> programs, const SandboxOptions& options, const std::string& filter)
      : python_(options.python), count_(std::ssize(programs)) {
    Spool input;
    for (const std::string& program : programs)
      input.write(hexadecimal(std::as_bytes(std::span(program))) + '\n');
    expect(lseek(input.descriptor(), 0, SEEK_SET) == 0, "cannot read a temporary file");
    std::vector<std::string> arguments = {python_,
                                          "-I",
                                          "-S",
                                          "-c",
                                          kRunnerSource,
                                          fmt::format("{}", options.seconds),
                                          concat(options.mebibytes),
                                          filter};
    const int failure = spawn(process_, std::move(arguments), bare_environment(),
                              {input.descriptor(), output_.descriptor(), errors_.descriptor()});
    if (failure != 0) {
      throw InputError(
          concat("cannot start ", python_, ": ", std::strerror(failure), " (name a Python 3 with --python)"));
    }
  }
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() { wait_for(process_); }

  void append_results(std::vector<ProgramResult>& results) {
    wait_for(process_);
    const MappedFile output = output_.finish(), errors = errors_.finish();
    if (std::ranges::count(output.bytes, '\n') != count_) {
      std::string_view last = "no message";
      for (std::string_view rest = errors.bytes; !rest.empty();) last = take_line(rest);
      throw InputError(concat(python_, " did not run the programs: ", last));
    }
    for (std::string_view rest = output.bytes; !rest.empty();)
      results.push_back(parse_result(std::string(take_line(rest))));
  }

 private:
  std::string python_;
  int64_t count_;
  Spool output_, errors_;
  pid_t process_ = 0;
};

std::vector<ProgramResult> run_in_parallel(std::span<const std::string> programs,
                                           const SandboxOptions& options, const std::string& filter) {
  const size_t shares = std::min<size_t>(programs.size(), std::min(omp_get_max_threads(), 16));
  std::deque<Runner> runners;
  for (size_t i = 0; i < shares; ++i) {
    const size_t begin = programs.size() * i / shares, end = programs.size() * (i + 1) / shares;
    runners.emplace_back(programs.subspan(begin, end - begin), options, filter);
  }
  std::vector<ProgramResult> results;
  for (Runner& runner : runners) runner.append_results(results);
  return results;
}

// Trusts the filter only after seeing it stop a program of our own. Empty if it does.
std::string obstacle_to_confinement(const std::string& python, const std::string& filter) {
  const std::string probe[] = {"try:\n  open('/dev/null')\nexcept PermissionError:\n  ans = 1"};
  const ProgramResult result = run_in_parallel(probe, {.python = python}, filter).front();
  if (result.value) return "";
  return filter.empty() ? "this system has no seccomp" : result.failure;
}

}  // namespace

std::vector<ProgramResult> run_programs(const std::vector<std::string>& programs,
                                        const SandboxOptions& options) {
  if (!(options.seconds >= 0.01 && options.seconds <= 3600)) {
    throw InputError("--program-seconds must be from 0.01 to 3600");
  }
  const std::string filter = system_call_filter();
  const std::string obstacle = obstacle_to_confinement(options.python, filter);
  if (!obstacle.empty() && !options.allow_unconfined) {
    throw InputError(concat("generated programs cannot be kept from your files and network here (", obstacle,
                            "); --allow-unconfined runs them anyway"));
  }
  return run_in_parallel(programs, options, obstacle.empty() ? filter : "");
}

}  // namespace dlm
