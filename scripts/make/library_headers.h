// What the Makefile precompiles. A source file still includes all that it needs. The JSON library is left
// out: few files use it, and all the others would instantiate its templates.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#elif __has_include(<fmt/format.h>)  // the engine and the ops can be built without these
#include <fmt/format.h>
#include <fmt/ranges.h>
#endif
