#include "sample/calls.h"

namespace dlm {

void Calls::begin() {
  inputs.clear();
  results.clear();
}

void Calls::run(const Batch& batch, const std::function<void()>& work) {
  std::vector<int64_t> key = inputs.layout();
  key.insert(key.end(), results.layout().begin(), results.layout().end());
  for (const Mask* mask : {&batch.mask, &batch.last_mask})
    key.insert(key.end(), {mask->view.most_queries, mask->view.most_keys});
  inputs.send();
  replays_.run(std::move(key), work);
  results.receive();
}

}  // namespace dlm
