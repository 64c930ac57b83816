#include "data/io/safetensors.h"
#include "tests/fuzz/fuzz.h"

void dlm::check(std::string_view input) {
  // With its length worked out, a header can grow and shrink. The body is always 16 bytes.
  const uint64_t length = input.size();
  const std::string framed = concat(std::string_view(reinterpret_cast<const char*>(&length), sizeof length),
                                    input, std::string(16, 'x'));
  const std::string_view bytes = input.starts_with('{') ? framed : input;
  const Safetensors file("input", {nullptr, bytes});
  const std::byte* end = std::as_bytes(std::span(bytes)).data() + bytes.size();
  for (auto tensor = file.tensors().rbegin(); tensor != file.tensors().rend(); ++tensor) {
    end -= tensor->bytes.size();
    expect(tensor->bytes.data() == end, "the tensors do not tile the end of the file");
    expect(&file.at(tensor->name) == &*tensor, "two tensors have one name");
  }
}
