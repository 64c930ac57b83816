#include "engine/op_description.h"

#include <map>

namespace dlm {
namespace {

struct Describer {
  size_t struct_size;
  const char* file;
  OpDescription (*describe)(Device&, const void*);
};

std::map<std::string_view, Describer>& describers() {
  static std::map<std::string_view, Describer> by_name;
  return by_name;
}

double bytes_of(const Operand& operand) {
  return static_cast<double>(operand.touched) * size_of(operand.view->dtype);
}

}  // namespace

double OpDescription::bytes() const {
  double total = 0;
  for (const Operand& operand : reads) total += bytes_of(operand);
  for (const Operand& operand : writes) total += (operand.view->add ? 2 : 1) * bytes_of(operand);
  for (const Operand& operand : updates) total += 2 * bytes_of(operand);
  return total;
}

std::string OpDescription::shapes() const {
  std::string text;
  const auto append = [&text](const std::vector<Operand>& operands, size_t most) {
    for (size_t i = 0; i < operands.size() && i < most; ++i) {
      const View& view = *operands[i].view;
      text += concat(text.empty() ? "" : ", ", operands[i].name, " ", view.rows, "×", view.cols);
    }
  };
  append(reads, 3);
  append(updates, 1);
  append(writes, 1);
  return text;
}

OpDescription describe(Device& device, const char* name, const void* op) {
  const auto found = describers().find(name);
  if (found == describers().end()) return {};
  OpDescription description = found->second.describe(device, op);
  description.struct_size = found->second.struct_size;
  description.file = found->second.file;
  for (auto* operands : {&description.reads, &description.writes, &description.updates})
    std::erase_if(*operands,
                  [](const Operand& operand) { return !*operand.view || operand.view->size() == 0; });
  return description;
}

void add_description(const char* name, size_t struct_size, const char* file,
                     OpDescription (*describe)(Device&, const void*)) {
  describers()[name] = {struct_size, file, describe};
}

}  // namespace dlm
