// Finds races in shared memory: two threads touch the same bytes, one of them changes these, and
// no chain of synchronisation puts one access before the other.
//
// Time advances at each synchronisation, and each access is stamped with its thread and time. A
// thread comes after all accesses from before the last barrier of the block, those of its warp
// from before the warp last met, and those that its vector clock covers. Only rarer ways to
// synchronise give a thread such a clock.
#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "cpu/memory.h"

namespace jaxkern::cpu {

class Block;

class Races {
 public:
  // Atomic and volatile accesses are strong, and do not race with each other. A pending write is
  // a cp.async that has not arrived.
  enum Kind : uint8_t { kWeak, kStrong, kPending };

  explicit Races(Block& block) : block_(block) {}
  void Allocate();
  void Start();
  bool enabled() const { return !writes_.empty(); }

  // Offsets are in the block's shared memory. Each lane reads at `base` plus its own offset.
  void ReadAll(const Warp& warp, Mask lanes, uint32_t base, const uint32_t* offsets, uint32_t bytes,
               Kind kind);
  void Read(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind);
  // Call it before memory changes to `value`.
  void Write(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind,
             const char* value);
  // A pending write arrives.
  void Land(const Warp& warp, int lane, uint32_t offset, uint32_t bytes);

  void Meet(const Warp& warp, Mask lanes);
  void Arrive(const Warp& warp, uint32_t barrier, bool waits);
  void Pass(uint32_t barrier, Mask warps, bool whole_block);

  // Synchronisation through memory. A strong write publishes what came before the thread's last
  // fence, and a strong read of that address acquires it.
  void Fence(const Warp& warp, Mask lanes);
  void Publish(uint32_t thread, uint64_t address);
  void Acquire(uint32_t thread, uint64_t address);

 private:
  using Clock = std::vector<uint32_t>;  // for each thread, the time before which all is known
  using SharedClock = std::shared_ptr<const Clock>;

  struct Stamp {
    uint32_t time = 0;
    uint32_t thread : 10 = 0;
    uint32_t kind : 2 = kWeak;
    uint32_t repeated : 1 = false;  // unordered writes stored the same value
    uint32_t place : 19 = 0;
  };

  // Reads are only listed for as long as nothing has been written since the last barrier.
  struct ListedRead {
    uint32_t offsets[kLanes];
    Stamp stamp;  // of lane 0
    Mask lanes;
    uint32_t base, bytes;
  };

  Stamp Now(const Warp& warp, int lane, Kind kind) const;
  bool Ordered(Stamp earlier, Stamp now) const;
  bool Conflict(Stamp earlier, Stamp now) const;
  void NoteRead(size_t cell, Stamp now);
  void NoteListedReads();
  void CheckRead(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now);
  void CheckWrite(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now, const char* value);
  [[noreturn]] void Report(const Warp& warp, size_t cell, Stamp earlier, bool earlier_wrote,
                           Stamp now, bool writes) const;

  void Tick();
  void Forget();
  void AddKnowledge(Clock& clock, uint32_t warp, Mask lanes) const;
  SharedClock Release(uint32_t warp, Mask lanes);
  static SharedClock Join(const SharedClock& a, const SharedClock& b);

  Block& block_;
  bool within_warps_ = true;
  int cell_shift_ = 2;
  // For each cell: its last write, its last read, and an earlier read by another thread.
  std::vector<Stamp> writes_, reads_, other_reads_;
  std::vector<ListedRead> listed_;
  bool written_ = false, touched_ = false;  // since the last barrier of the block
  size_t pending_ = 0;

  uint32_t time_ = 1, block_time_ = 1, warp_times_[kLanes] = {};
  bool has_clocks_ = false;
  std::vector<SharedClock> clocks_, fenced_;  // by thread
  std::unordered_map<uint64_t, SharedClock> published_;
  SharedClock arrivals_[16];
};

}  // namespace jaxkern::cpu
