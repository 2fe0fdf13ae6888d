// Which accesses to shared memory a thread comes after.
//
// Time advances at each synchronisation. A thread comes after all accesses from before the last
// barrier of the block, those of its warp from before the warp last met, and those that its vector
// clock covers. Only rarer ways to synchronise give a thread such a clock.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "cpu/program.h"

namespace jaxkern::cpu {

class Ordering {
 public:
  void Allocate(uint32_t threads);
  // Puts all accesses so far before all that follow, and on a restart takes time back to zero.
  void Forget();
  void Restart();

  uint32_t time() const { return time_; }
  uint32_t block_time() const { return block_time_; }
  // Advances time. Until an access asks for that, there is nothing to order.
  void Touch() { ++time_, touched_ = true; }
  bool Before(uint32_t thread, uint32_t time, uint32_t later_thread) const;

  void Meet(const Warp& warp, Mask lanes) {
    if (touched_) Join(warp, lanes);
  }
  // Barriers that do not stop the whole block: a warp passes by, or these warps go on.
  void Arrive(const Warp& warp, uint32_t barrier);
  void Pass(uint32_t barrier, Mask warps);

  // Synchronisation through memory. A strong write publishes what came before the thread's last
  // fence, and a strong read of that address acquires it.
  void Fence(const Warp& warp, Mask lanes);
  void Publish(uint32_t thread, uint64_t address);
  void Acquire(uint32_t thread, uint64_t address);

 private:
  using Clock = std::vector<uint32_t>;  // for each thread, the time before which all is known
  using SharedClock = std::shared_ptr<const Clock>;

  void Join(const Warp& warp, Mask lanes);
  void AddKnowledge(Clock& clock, uint32_t warp, Mask lanes) const;
  std::shared_ptr<Clock> NewClock();
  SharedClock Release(uint32_t warp, Mask lanes);
  SharedClock Latest(const SharedClock& a, const SharedClock& b);

  uint32_t time_ = 0, block_time_ = 0, warp_times_[kLanes] = {};
  bool touched_ = false, has_clocks_ = false;
  std::vector<SharedClock> clocks_, fenced_;  // by thread
  std::unordered_map<uint64_t, SharedClock> published_;
  SharedClock arrivals_[16];
  std::array<SharedClock, 3> last_join_;  // the lanes of a warp tend to ask for the same one
};

}  // namespace jaxkern::cpu
