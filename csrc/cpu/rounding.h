// The host's floating-point environment.
#pragma once

#include <cfenv>

#include "cpu/program.h"

namespace jaxkern::cpu {

inline void SetRounding(Rounding rounding) {
#ifdef __x86_64__
  // Far quicker than fesetround, which also sets the x87 unit.
  constexpr unsigned kControl[] = {0x1fbf, 0x7fbf, 0x3fbf, 0x5fbf};
  __builtin_ia32_ldmxcsr(kControl[int(rounding)]);
#else
  constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kModes[int(rounding)]);
#endif
}

// IEEE arithmetic while it lives. XLA calls handlers with subnormals flushed to zero.
class IeeeEnvironment {
 public:
  IeeeEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
    SetRounding(Rounding::kNearest);
  }
  IeeeEnvironment(const IeeeEnvironment&) = delete;
  ~IeeeEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

}  // namespace jaxkern::cpu
