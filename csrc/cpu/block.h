// A thread block: its warps, shared memory and barriers. One object runs many blocks in turn.
#pragma once

#include <vector>

#include "cpu/launch.h"
#include "cpu/races.h"
#include "cpu/warp.h"

namespace jaxkern::cpu {

// A cp.async that has been issued. Its bytes arrive only when the thread waits for them.
struct Copy {
  char bytes[16];
  uint32_t offset, size;  // in shared memory
  uint32_t age;           // the commits since it was issued
};

class Block {
 public:
  static constexpr uint32_t kBarriers = 16;

  // `watch` is called now and then, and gives the reason if the block must stop.
  Block(const Launch& launch, std::function<std::string()> watch);
  Block(const Block&) = delete;

  void Start(Memory& memory, uint64_t index);
  // Returns true when the block has ended, and false if it seems to wait for another block: it
  // has read one value from one address `patience` times.
  bool Run(uint64_t patience);

  // Counts a backward branch or a call.
  void Tick(const Warp& warp, Mask lanes) {
    if (--fuel_ == 0) [[unlikely]]
      Watch(warp, lanes);
  }
  // Notes a read of global memory that other blocks may change, or progress that ends a wait.
  void PollGlobal(uint64_t address, uint64_t value);
  void Progress() { repeats_ = 0; }

  // A whole warp comes to a barrier, with the number of its lanes that vote true. `threads` is
  // zero for the whole block. Returns whether the warp can go on at once.
  bool Arrive(Warp& warp, int lane, uint32_t id, uint32_t threads, bool waits, uint32_t votes);
  // The same for a plain __syncthreads().
  bool Synchronise(const Warp& warp) { return Enter(barriers_[0], warp, 0, true); }
  void Retire();  // a warp has ended

  // Of the last barrier that a warp passed: the threads that came, and those that voted true.
  struct Tally {
    uint32_t threads = 0, votes = 0;
  };
  const Tally& tally(const Warp& warp) const { return tallies_[warp.index]; }

  [[noreturn]] void Fault(uint32_t thread, uint32_t place, const std::string& message) const;
  Launch::Dim3 ThreadIndex(uint32_t thread) const;
  std::string NameThread(uint32_t thread) const;

  const Launch& launch;
  Memory* memory = nullptr;
  Launch::Dim3 index{};

  uint64_t clock = 0;

  std::vector<char> shared;
  std::vector<Region> shared_variables;   // by their number
  std::vector<std::vector<Copy>> copies;  // by thread
  Races races;

 private:
  struct Barrier {
    Mask waiting = 0;        // a set of warps
    bool passed_by = false;  // a warp has arrived without waiting
    uint32_t warps = 0, expected = 0;
    Tally tally;
  };

  void Watch(const Warp& warp, Mask lanes);
  bool Enter(Barrier& barrier, const Warp& warp, uint32_t expected, bool waits) {
    barrier.expected = expected;
    barrier.waiting |= Mask{waits} << warp.index;
    ++barrier.warps;
    ++at_barriers_;
    return TryBarrier(barrier);
  }
  bool TryBarrier(Barrier& barrier) {
    if (barrier.warps < (barrier.expected ? barrier.expected : live_warps_)) return false;
    Open(barrier);
    return true;
  }
  void Open(Barrier& barrier);
  [[noreturn]] void Deadlock() const;

  std::function<std::string()> watch_;
  uint32_t fuel_ = 1;
  std::vector<Warp> warps_;
  uint32_t live_warps_ = 0, at_barriers_ = 0;
  Barrier barriers_[kBarriers];
  Tally tallies_[kLanes];

  // Brent's cycle detection, over the polls of global memory.
  uint64_t polls_ = 0, polled_address_ = 0, polled_value_ = 0, repeats_ = 0;
};

}  // namespace jaxkern::cpu
