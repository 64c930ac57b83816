#include "engine/memory/transfer.h"

#include "engine/tools/tally.h"

namespace dlm {

void copy_to_device(Device& device, void* target, const void* host, int64_t bytes) {
  if (bytes == 0) return;
  if (device.tally() != nullptr) ++device.tally()->counts.uploads;
  if (!device.shape_only()) device.upload(target, host, bytes);
}

void copy_to_host(Device& device, void* host, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  if (device.tally() != nullptr) ++device.tally()->counts.reads;
  if (!device.shape_only()) device.download(host, source, bytes);
}

}  // namespace dlm
