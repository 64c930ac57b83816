#pragma once

#include "engine/device.h"
#include "engine/tools/tuning.h"

// A tuning as a JSON file. It is for one kind of card and one version of cuBLAS, which it names; one that
// names neither is for any. The .json files in this folder are built into the program.
namespace dlm {

struct TableChoice {
  std::string path;           // none: the built-in table for the device, if there is one
  bool is_runs_copy = false;  // then the device keeps its defaults if the file is absent, or is for another
};

// Does nothing to a device that has no variants, unless the user named the table, which is then refused.
void apply_table(Device& device, const TableChoice& choice);

// The text that was applied, or none.
inline std::string table_of(const Device& device) { return device.tuning ? device.tuning->table : ""; }

// The device's present tuning, as a table for this card.
std::string table_text(const Device& device);
bool is_table(std::string_view text);

}  // namespace dlm
