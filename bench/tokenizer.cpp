// Our side of bench/tokenizer.py: tokenizer_bench TOKENIZER FILE, where a zero byte ends each text of FILE.
// Prints the processor seconds of loading and of two passes, then the number of tokens in a pass.
#include "data/tokenizer/tokenizer.h"

#include <cstdio>
#include <ctime>
#include <exception>

#include "data/io/files.h"
#include "engine/error.h"

namespace {

template <class Work>
void print_seconds(Work work) {
  const std::clock_t start = std::clock();
  work();
  std::printf("%f ", static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
}

}  // namespace

int main(int argc, char** argv) try {
  dlm::expect(argc == 3, "usage: tokenizer_bench TOKENIZER FILE");
  const std::string file = dlm::read_file(argv[2]);
  std::vector<std::string_view> texts;
  for (size_t start = 0, end = 0; (end = file.find('\0', start)) != std::string::npos; start = end + 1) {
    texts.emplace_back(file.data() + start, end - start);
  }
  dlm::Tokenizer tokenizer;
  print_seconds([&] { tokenizer = dlm::Tokenizer::load(argv[1]); });
  size_t tokens = 0;
  for (int pass = 0; pass < 2; ++pass) {
    std::vector<std::vector<dlm::Token>> results;  // kept, as the peer keeps its own
    print_seconds([&] {
      for (const std::string_view text : texts) results.push_back(tokenizer.encode(text));
    });
    tokens = 0;
    for (const auto& ids : results) tokens += ids.size();
  }
  std::printf("%zu\n", tokens);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
