#include "engine/cpu/cpu.h"

#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "simd_levels.h"

namespace dlm {
namespace {

struct Level {
  const char* name;
  bool supported;
};

// From the best down.
std::vector<Level> known_levels() {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return {{"cpu:avx512_bf16",
           avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")},
          {"cpu:avx512", avx512},
          {"cpu:avx2", avx2},
          {"cpu:portable", true}};
#elif defined(__aarch64__)
  return {{"cpu:neon", true}, {"cpu:portable", true}};
#else
  return {{"cpu:portable", true}};
#endif
}

std::vector<Level> levels() {
  std::vector<Level> built = known_levels();
  std::erase_if(built, [](const Level& level) {
    return std::strstr(DLM_SIMD_LEVELS, concat(level.name, " ").c_str()) == nullptr;
  });
  return built;
}

std::vector<DeviceListing> list() {
  std::vector<DeviceListing> devices;
  for (const Level& level : levels()) {
    devices.push_back({level.name,
                       level.supported ? Cpu(level.name, {.shape_only = true}).description()
                                       : "this processor lacks these instructions",
                       level.supported});
  }
  return devices;
}

std::unique_ptr<Device> open(const std::string& variant, const DeviceOptions& options) {
  for (const Level& level : levels()) {
    if (level.supported && (variant.empty() || "cpu:" + variant == level.name)) {
      return std::make_unique<Cpu>(level.name, options);
    }
  }
  throw InputError(concat("--device cpu:", variant,
                          ": not a SIMD level of this build and processor (dlm info lists them)"));
}

const bool registered = add_backend({"cpu", 0, list, open});

// Denormals cost x86 processors a hundred cycles each, and probabilities underflow all the time.
#ifdef __x86_64__
class FlushDenormals {
 public:
  FlushDenormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};
#else
struct FlushDenormals {};
#endif

}  // namespace

Cpu::Cpu(const char* kernels, const DeviceOptions& options)
    : HostDevice(kernels, options),
      team_(options.threads > 0 ? options.threads : within_cpu_quota(omp_get_max_threads())) {
  if (!options.shape_only) scratch_ = HostDevice::allocate(most_threads() * kScratchBytes);
}

std::string Cpu::description() const {
  return concat(identity(), ", ", most_threads(), most_threads() == 1 ? " thread" : " threads");
}

std::string Cpu::identity() const { return concat("CPU, ", std::strchr(kernels(), ':') + 1); }

bool Cpu::has_fast_bf16() const { return std::strcmp(kernels(), "cpu:avx512_bf16") == 0; }

Cpu::Caches Cpu::caches() {
  constexpr Caches kUsual{32 << 10, 1 << 20};
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Caches reported{sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
  if (reported.l1 > 0 && reported.l2 > 0) return reported;
#endif
  return kUsual;
}

int Cpu::thread() { return omp_get_thread_num(); }

void Cpu::run_tasks(int64_t count, Sharing sharing, const void* closure, void (*run)(const void*, int64_t)) {
  if (shape_only()) return;
  if (count <= 1 || threads() == 1) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task = 0; task < count; ++task) run(closure, task);
    if (threads() == 1 && most_threads() > 1 && team_.is_due(omp_get_wtime()))
      team_.review(omp_get_wtime(), seconds_queued());
    return;
  }
  const bool reviews = team_.is_due(omp_get_wtime());
  std::atomic<double> queued = 0;
#pragma omp parallel num_threads(threads())
  {
    [[maybe_unused]] const FlushDenormals flush;
    if (sharing == kEvenly) {
#pragma omp for schedule(static) nowait
      for (int64_t task = 0; task < count; ++task) run(closure, task);
    } else {
#pragma omp for schedule(dynamic) nowait
      for (int64_t task = 0; task < count; ++task) run(closure, task);
    }
    if (reviews) queued += seconds_queued();
  }
  if (reviews) team_.review(omp_get_wtime(), queued);
}

}  // namespace dlm
