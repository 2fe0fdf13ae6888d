// Stops a kernel that runs past its time limit, or when the user presses Ctrl-C.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace jaxkern::cpu {

class Stopwatch {
 public:
  double Seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Watches the thread that made it.
class Watchdog {
 public:
  explicit Watchdog(double timeout) : timeout_(timeout) {}
  Watchdog(const Watchdog&) = delete;
  ~Watchdog();

  // A block has ended, so the limit counts anew.
  void Reset() { cpu_start_.reset(); }
  // The reason to stop, or nothing.
  std::string Check();

 private:
  double timeout_;
  Stopwatch started_;
  double next_check_ = 0.01;
  std::optional<double> cpu_start_;
  std::optional<uint32_t> interrupts_;  // their count when it began to listen
};

}  // namespace jaxkern::cpu
