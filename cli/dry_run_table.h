#pragma once

#include "train/dry_run.h"

namespace dlm {

// What `dlm profile --dry-run` prints. Neither ends with a newline.
std::string dry_run_table(const DryRun& run);
std::string dry_run_json(const DryRun& run);

}  // namespace dlm
