#include "engine/device.h"

#include <algorithm>

#include "engine/tools/profiler.h"

namespace dlm {
namespace {

std::vector<Backend>& backends() {
  static std::vector<Backend> by_preference;
  return by_preference;
}

bool is_usable(const Backend& backend) {
  const std::vector<DeviceListing> devices = backend.list();
  return std::any_of(devices.begin(), devices.end(),
                     [](const DeviceListing& device) { return device.usable; });
}

}  // namespace

std::function<double()> Device::time(const std::function<void()>& work) {
  synchronize();
  const double start = now();
  work();
  synchronize();
  return [seconds = now() - start] { return seconds; };
}

bool add_backend(const Backend& backend) {
  backends().push_back(backend);
  std::stable_sort(backends().begin(), backends().end(),
                   [](const Backend& a, const Backend& b) { return a.preference > b.preference; });
  return true;
}

std::vector<DeviceListing> list_devices() {
  std::vector<DeviceListing> devices;
  for (const Backend& backend : backends()) {
    for (DeviceListing& device : backend.list()) devices.push_back(std::move(device));
  }
  return devices;
}

std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options) {
  const size_t colon = name.find(':');
  const std::string kind = name.substr(0, colon);
  const std::string variant = colon == std::string::npos ? "" : name.substr(colon + 1);
  std::string kinds;
  for (const Backend& backend : backends()) {
    const bool chosen = name == "auto" ? backend.preference >= 0 && is_usable(backend) : kind == backend.kind;
    if (chosen) return backend.open(variant, options);
    kinds += concat(kinds.empty() ? "" : ", ", backend.kind);
  }
  throw InputError(concat("--device ", name, ": this build has no such device (it has ", kinds, ")"));
}

}  // namespace dlm
