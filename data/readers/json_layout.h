#pragma once

#include "data/readers/json_cursor.h"
#include "data/readers/reading.h"

namespace dlm {

// Finds the records of a JSON file: values one after another, the items of an array, or a table in one
// object.
void for_each_json_record(TextStream& stream, JsonLayout layout, const ReadOptions& options,
                          const std::function<void(Flat)>& take);

}  // namespace dlm
