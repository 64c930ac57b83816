#pragma once

#include <filesystem>

#include "data/files.h"

// What dlm leaves in a folder is never that folder's data: it may hold held-out text, and it appears while a
// run is under way.
namespace dlm {

bool add_output_kind(const FileKind& kind);

// A file of one of those kinds, a log by its name, or where this process's own output goes.
bool is_output(const std::filesystem::path& path);

}  // namespace dlm
