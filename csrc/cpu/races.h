// Finds races in shared memory: two threads touch the same bytes, one of them changes these, and
// no chain of synchronisation puts one access before the other.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/ordering.h"
#include "cpu/warp.h"

namespace jaxkern::cpu {

class Block;

class Races {
 public:
  // Atomic and volatile accesses are strong, and do not race with each other. A pending write is
  // a cp.async that has not arrived.
  enum Kind : uint8_t { kWeak, kStrong, kPending };

  // Each lane touches `bytes` bytes, at `base` plus its own offset in the block's shared memory.
  struct Touch {
    Mask lanes;
    uint32_t base, bytes;
    Kind kind;
    Pattern pattern;
    const uint32_t* offsets;
  };

  explicit Races(Block& block) : block_(block) {}
  void Allocate();
  void Start();
  // Puts all accesses so far before all that follow.
  void Forget();

  // Call those for writes before memory changes. `values` has `bytes` bytes for each lane.
  void ReadAll(const Warp& warp, Touch touch);
  void WriteAll(const Warp& warp, const Touch& touch, const char* values);
  void Read(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind);
  void Write(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind,
             const char* value);
  // A pending write arrives.
  void Land(const Warp& warp, int lane, uint32_t offset, uint32_t bytes);

  Ordering order;

 private:
  // An access: from the top, its time, two flags and its thread.
  using Stamp = uint32_t;
  static constexpr Stamp kThread = 0x3ff, kStrongBit = 0x400;
  static constexpr Stamp kRepeatedBit = 0x800;  // unordered writes have stored the same value
  static constexpr int kTimeShift = 12;
  static constexpr Stamp kInFlight = ~Stamp{0} << kTimeShift;  // the time of a pending write

  // Reads are only listed for as long as nothing has been written since the last barrier.
  struct ListedRead {
    uint32_t offsets[kLanes];
    Touch touch;
    Stamp first;
  };

  bool enabled() const { return !writes_.empty(); }
  Stamp Floor() const { return order.block_time() << kTimeShift; }
  Stamp Now(const Warp& warp, Kind kind);  // of lane 0
  void Advance(uint32_t place);
  void Restart();
  bool InWords(const Touch& touch) const {
    return touch.pattern == Pattern::kConsecutive && touch.bytes == 4 && cell_shift_ == 2;
  }
  void MakeRoom();
  void CheckReads(const Warp& warp, const Touch& touch, Stamp first);
  bool Conflict(Stamp earlier, Stamp now) const;
  void NoteRead(size_t cell, Stamp now);
  void NoteListedReads();
  void CheckRead(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now);
  void CheckWrite(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now, const char* value);
  // Handles consecutive words at once, unless another thread has touched one that matters.
  template <bool kWrites>
  static bool TryTogether(Races& races, const Touch& touch, Stamp first, const char* values);
  [[noreturn]] void Report(const Warp& warp, size_t cell, Stamp earlier, bool earlier_wrote,
                           Stamp now, bool writes) const;

  Block& block_;
  bool within_warps_ = true;
  int cell_shift_ = 2;
  // For each cell: its last write, its last read, and an earlier read by another thread.
  std::vector<Stamp> writes_, reads_, other_reads_;
  std::vector<uint32_t> places_;  // by time, since the last barrier of the block
  std::vector<ListedRead> listed_;
  size_t listed_count_ = 0;
  uint32_t stamped_time_ = 0, stamped_place_ = 0;  // of the last access
  bool written_ = false;                           // since that barrier
  size_t pending_ = 0;
};

inline Races::Stamp Races::Now(const Warp& warp, Kind kind) {
  uint32_t place = warp.place();
  if (order.time() != stamped_time_ || place != stamped_place_) Advance(place);
  return stamped_time_ << kTimeShift | (kind == kStrong ? kStrongBit : 0) | warp.Thread(0);
}

inline void Races::ReadAll(const Warp& warp, Touch touch) {
  if (!enabled()) return;
  // The shadow has room for two readers.
  if (touch.pattern == Pattern::kSame) {
    touch.lanes = (touch.lanes & -touch.lanes) | std::bit_floor(touch.lanes);
  }
  Stamp first = Now(warp, touch.kind);
  if (written_) return CheckReads(warp, touch, first);
  if (listed_count_ == listed_.size()) MakeRoom();
  ListedRead& read = listed_[listed_count_++];
  std::copy_n(touch.offsets, kLanes, read.offsets);
  read.touch = touch;
  read.first = first;
}

}  // namespace jaxkern::cpu
