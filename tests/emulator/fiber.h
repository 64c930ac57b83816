#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && defined(__ELF__) && !defined(DLM_EMULATOR_UCONTEXT)
#define DLM_EMULATOR_OWN_SWITCH
#else
#ifndef _XOPEN_SOURCE
#define _XOPEN_SOURCE 700
#endif
#include <ucontext.h>
#endif

namespace dlm::emulator {

// A stack, and a place in the code that runs on it.
class Fiber {
 public:
  Fiber() = default;                // whoever calls `switch_to` on it
  explicit Fiber(void (*entry)());  // a new stack; `entry` never returns
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Called on the running fiber. Returns when another switches back to it.
  void switch_to(Fiber& next);
  bool has_on_stack(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(stack_) < stack_bytes_;
  }

 private:
  static void start();
  void arrive();

#ifdef DLM_EMULATOR_OWN_SWITCH
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  [[maybe_unused]] void* sanitizer_state_ = nullptr;
};

}  // namespace dlm::emulator
