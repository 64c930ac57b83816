#pragma once

#include "engine/memory/parameters.h"
#include "engine/memory/transfer.h"
#include "engine/tools/build_facts.h"

// A model's parameters as a safetensors file of named fp32 tensors. It is replaced atomically, holds a format
// version and a checksum, and says nothing of time or host.
namespace dlm {

// A buffer with the parameters' layout, stored a parameter at a time under `prefix` and the parameter's name.
struct Section {
  std::string prefix;
  Tensor flat;
};
// A checkpoint has these beside the weights, which have no prefix.
constexpr const char *kFirstMoments = "adam.first.", *kSecondMoments = "adam.second.", *kAverage = "ema.";

// Hands over a parameter's values in one of the sections.
using ValuesOf = std::function<void(size_t section, const Parameters::Entry&, const TakeValues&)>;
// For values that lie in no buffer.
void save_values(const std::string& path, const Parameters& parameters,
                 const std::vector<std::string>& prefixes, const ValuesOf& values_of, const Facts& metadata);
void save_sections(const std::string& path, const Parameters& parameters,
                   const std::vector<Section>& sections, const Facts& metadata);
// Fills `sections` and then the parameters, and returns the metadata. Another program's weights need no
// checksum.
Facts load_sections(const std::string& path, Parameters& parameters, const std::vector<Section>& sections);

void save_weights(const std::string& path, const Parameters& parameters);
// Reads a weights file, or the raw weights of a checkpoint. Returns their step, or 0.
int64_t load_weights(const std::string& path, Parameters& parameters);
int64_t step_in(Facts metadata);

}  // namespace dlm
