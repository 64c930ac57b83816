#include "tests/emulator/emulator.h"

#include <cstdio>
#include <cstring>
#include <map>
#include <sstream>

#include "tests/emulator/grid.h"

namespace dlm::emulator {
namespace {

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : fallback;
}

std::vector<std::string> split_at_commas(const std::string& text) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
  return parts;
}

std::vector<EmulatedGpu> read_gpus() {
  const std::map<std::string, size_t> shared_kib{{"70", 96}, {"75", 64},  {"80", 163},  {"86", 99},
                                                 {"89", 99}, {"90", 227}, {"100", 227}, {"120", 99}};
  const std::string count = variable("DLM_EMULATE_GPUS", "1");
  if (count.size() != 1 || count < "1" || count > "8") {
    throw InputError(concat("DLM_EMULATE_GPUS is ", count, ": use 1 to 8"));
  }
  const std::vector<std::string> kinds = split_at_commas(variable("DLM_EMULATE_SM", "90"));
  std::vector<EmulatedGpu> gpus;
  for (int number = 0; number < std::stoi(count); ++number) {
    const std::string& sm = kinds[std::min<size_t>(number, kinds.size() - 1)];
    if (!shared_kib.contains(sm)) {
      throw InputError(concat("DLM_EMULATE_SM is ", sm, ": use 70, 75, 80, 86, 89, 90, 100 or 120"));
    }
    gpus.push_back({number, std::stoi(sm), shared_kib.at(sm) << 10});
  }
  // Unless emulated GPUs were asked for, the variable speaks of the machine's real ones.
  const std::string shown = variable("CUDA_VISIBLE_DEVICES", "");
  if (shown.empty() || std::getenv("DLM_EMULATE_GPUS") == nullptr) return gpus;
  std::vector<EmulatedGpu> visible;
  for (const std::string& number : split_at_commas(shown)) {
    if (number.size() != 1 || number < "0" || number >= count) break;
    visible.push_back(gpus[std::stoi(number)]);
  }
  return visible;
}

Settings read_settings() {
  const std::string order = variable("DLM_EMULATE_ORDER", "forward");
  const std::string memory = variable("DLM_EMULATE_MEMORY_MIB", "8192");
  if (order != "forward" && order != "reverse") {
    throw InputError(concat("DLM_EMULATE_ORDER is ", order, ": use forward or reverse"));
  }
  if (memory.size() > 9 || memory.find_first_not_of("0123456789") != std::string::npos) {
    throw InputError(concat("DLM_EMULATE_MEMORY_MIB is ", memory, ": use a whole number"));
  }
  return {.gpus = read_gpus(),
          .reverse = order == "reverse",
          .memory = std::stoul(memory) << 20,
          .launch_blocking = variable("CUDA_LAUNCH_BLOCKING", "0") == "1",
          .statistics = variable("DLM_EMULATE_STATISTICS", "0") == "1"};
}

}  // namespace

const Settings& settings() {
  static const auto& instance = *new Settings(read_settings());  // outlives the devices
  return instance;
}

std::string& running_range() {
  static auto* name = new std::string;  // outlives the devices, which synchronise as the program ends
  return *name;
}

void report(const std::string& message) {
  const std::string place = running_range().empty() ? "" : concat(" (in ", running_range(), ")");
  std::fprintf(stderr, "emulator: %s%s%s\n", message.c_str(), running_thread().c_str(), place.c_str());
}

void fill_with_poison(void* start, size_t bytes) {
  auto* memory = static_cast<char*>(start);
  const size_t tail = bytes % sizeof kPoison;
  for (size_t i = 0; i < bytes - tail; i += sizeof kPoison) std::memcpy(memory + i, &kPoison, sizeof kPoison);
  std::memcpy(memory + bytes - tail, &kPoison, tail);
}

}  // namespace dlm::emulator
