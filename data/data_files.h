#pragma once

#include "data/records.h"

// Which files the user's paths stand for. Folders are walked, what is not data is left out, and files,
// folders and members of archives that are named as splits are splits.
namespace dlm {

enum class SplitName { kNone, kTrain, kValid, kTest };

struct TrainingFiles {
  std::vector<DataFile> train, valid;
};

// Test files are in neither list.
TrainingFiles training_files(const std::vector<std::string>& paths, const ReadOptions& options,
                             const Notice& notice);
// The split that is `preferred`, else the other held-out one, else everything.
std::vector<DataFile> held_out_files(const std::vector<std::string>& paths, SplitName preferred,
                                     const ReadOptions& options, const Notice& notice);

}  // namespace dlm
