#pragma once

#include <cstdint>
#include <string_view>

// The same on every machine and in every version: splits, fingerprints and the built-in task rest on these.
namespace dlm {

// SplitMix64's finaliser.
inline uint64_t scramble(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

// FNV-1a, scrambled.
inline uint64_t stable_hash(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3;
  return scramble(hash);
}

// Of a list of texts, one at a time.
inline uint64_t hash_after(uint64_t earlier, std::string_view bytes) {
  return scramble(earlier + stable_hash(bytes));
}

}  // namespace dlm
