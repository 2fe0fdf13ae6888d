// The shadow of shared memory.
#include "cpu/races.h"

#include <algorithm>
#include <cstring>

#include "cpu/access.h"
#include "cpu/block.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr size_t kMaxListedReads = 2048;
constexpr uint32_t kLastTime = (1 << 20) - 2;

// Whether the last read should be kept as the other one. A read by another warp is the more
// likely to race with what this warp writes later.
bool Keeps(uint32_t last, uint32_t other, uint32_t now, uint32_t floor) {
  constexpr uint32_t kThread = 0x3ff, kWarp = 0x3e0;
  return (last >= floor) & (((last ^ now) & kThread) != 0) &
         ((other < floor) | (((last ^ now) & kWarp) != 0) | (((other ^ now) & kWarp) == 0));
}

}  // namespace

void Races::Allocate() {
  const Launch& launch = block_.launch;
  if (launch.settings.races == Settings::kOff || launch.Threads() == 1) return;
  within_warps_ = launch.settings.races == Settings::kBetweenThreads;
  cell_shift_ = std::countr_zero(launch.program.narrowest_store);
  for (auto* stamps : {&writes_, &reads_, &other_reads_}) {
    stamps->resize(block_.shared.size() >> cell_shift_);
  }
  order.Allocate(launch.Threads());
}

void Races::Start() {
  if (std::exchange(pending_, 0)) std::ranges::fill(writes_, 0);
  Forget();
}

void Races::Forget() {
  if (order.time() > kLastTime / 2) return Restart();
  order.Forget();
  stamped_time_ = 0;
  listed_count_ = 0;
  written_ = pending_ > 0;
}

// Stamps have few bits of time. This loses nothing at a barrier, and never invents a race.
void Races::Restart() {
  for (auto* stamps : {&writes_, &reads_, &other_reads_}) {
    for (Stamp& stamp : *stamps) stamp = stamp >= kInFlight ? stamp : 0;
  }
  order.Restart();
  Forget();
}

void Races::Advance(uint32_t place) {
  if (order.time() >= kLastTime) Restart();
  order.Touch();
  stamped_time_ = order.time();
  stamped_place_ = place;
  size_t index = stamped_time_ - order.block_time();
  if (index >= places_.size()) places_.resize(2 * index);
  places_[index] = place;
}

void Races::MakeRoom() {
  if (listed_.size() == kMaxListedReads) return NoteListedReads();
  listed_.emplace_back();
}

inline bool Races::Conflict(Stamp earlier, Stamp now) const {
  uint32_t thread = earlier & kThread, own = now & kThread;
  if (earlier < Floor() || thread == own || earlier & now & kStrongBit) return false;
  // A volatile access is taken as a sign of code that relies on a warp running in step.
  if (thread / kLanes == own / kLanes && (!within_warps_ || (earlier | now) & kStrongBit)) {
    return false;
  }
  return !order.Before(thread, earlier >> kTimeShift, own);
}

inline void Races::NoteRead(size_t cell, Stamp now) {
  if (Keeps(reads_[cell], other_reads_[cell], now, Floor())) other_reads_[cell] = reads_[cell];
  reads_[cell] = now;
}

template <bool kWrites>
bool Races::TryTogether(Races& races, const Touch& touch, Stamp first, const char* values) {
  size_t cell = (touch.base + touch.offsets[0]) / 4;
  Stamp* __restrict writes = &races.writes_[cell];
  Stamp* __restrict reads = &races.reads_[cell];
  Stamp* __restrict others = &races.other_reads_[cell];
  Stamp floor = races.Floor();
  const char* old = races.block_.shared.data() + 4 * cell;

  alignas(64) Stamp changes[kLanes];
  Stamp suspect = 0;
  Mask lanes = touch.lanes;
  JAXKERN_INDEPENDENT
  for (int i = 0; i < kLanes; ++i) {
    auto foreign = [&](Stamp stamp) {
      return -Stamp(stamp >= floor) & (stamp ^ (first + i)) & kThread;
    };
    Stamp active = -Stamp((lanes & kLaneBits[i]) != 0);
    changes[i] =
        active & -Stamp(kWrites && Peek<uint32_t>(old + 4 * i) != Peek<uint32_t>(values + 4 * i));
    suspect |= (active & (foreign(writes[i]) | -Stamp(writes[i] >= kInFlight))) |
               (changes[i] & (foreign(reads[i]) | foreign(others[i])));
  }
  if (suspect) return false;
  JAXKERN_INDEPENDENT
  for (int i = 0; i < kLanes; ++i) {
    Stamp now = first + i, changed = kWrites ? changes[i] : 0;
    bool observes = lanes & kLaneBits[i] & ~changed;
    if (kWrites) writes[i] = (now & changed) | (writes[i] & ~changed);
    others[i] = Choose(observes & Keeps(reads[i], others[i], now, floor), reads[i], others[i]);
    reads[i] = Choose(observes, now, reads[i]);
  }
  return true;
}

void Races::NoteListedReads() {
  static const auto together = Fast<&TryTogether<false>>();
  for (ListedRead& read : std::span(listed_).first(std::exchange(listed_count_, 0))) {
    Touch& touch = read.touch;
    touch.offsets = read.offsets;
    if (InWords(touch) && together(*this, touch, read.first, nullptr)) continue;
    for (int lane : Each(touch.lanes)) {
      uint32_t offset = touch.base + read.offsets[lane];
      for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + touch.bytes;
           ++cell) {
        NoteRead(cell, read.first + lane);
      }
    }
  }
}

inline void Races::CheckRead(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now) {
  for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + bytes; ++cell) {
    Stamp write = writes_[cell];
    if (write >= Floor() &&
        (write >= kInFlight || (!(write & kRepeatedBit) && Conflict(write, now)))) {
      Report(warp, cell, write, true, now, false);
    }
    NoteRead(cell, now);
  }
}

void Races::CheckWrite(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now,
                       const char* value) {
  const char* old = block_.shared.data() + offset;
  for (size_t at = 0; at < bytes; at += size_t{1} << cell_shift_) {
    size_t cell = (offset + at) >> cell_shift_;
    Stamp& write = writes_[cell];
    bool conflict = write < kInFlight && Conflict(write, now);
    bool same = cell_shift_ == 2   ? Peek<uint32_t>(old + at) == Peek<uint32_t>(value + at)
                : cell_shift_ == 1 ? Peek<uint16_t>(old + at) == Peek<uint16_t>(value + at)
                                   : old[at] == value[at];
    if (same && write < kInFlight) {
      // It changes nothing, so it races only with a later change, as a read does.
      if (conflict) write |= kRepeatedBit;
      if (now < kInFlight) NoteRead(cell, now);
      continue;
    }
    if (conflict) Report(warp, cell, write, true, now, true);
    for (Stamp read : {reads_[cell], other_reads_[cell]}) {
      if (Conflict(read, now)) Report(warp, cell, read, false, now, true);
    }
    write = now;
  }
}

void Races::Read(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind) {
  if (enabled()) CheckRead(warp, offset, bytes, Now(warp, kind) + lane);
}

void Races::Write(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind,
                  const char* value) {
  if (!enabled()) return;
  Stamp now = Now(warp, kind) + lane;
  if (listed_count_) NoteListedReads();
  written_ = true;
  pending_ += kind == kPending;
  CheckWrite(warp, offset, bytes, kind == kPending ? now | kInFlight : now, value);
}

void Races::CheckReads(const Warp& warp, const Touch& touch, Stamp first) {
  static const auto together = Fast<&TryTogether<false>>();
  if (InWords(touch) && together(*this, touch, first, nullptr)) return;
  for (int lane : Each(touch.lanes)) {
    CheckRead(warp, touch.base + touch.offsets[lane], touch.bytes, first + lane);
  }
}

void Races::WriteAll(const Warp& warp, const Touch& touch, const char* values) {
  static const auto together = Fast<&TryTogether<true>>();
  char* memory = block_.shared.data() + touch.base;
  if (!enabled()) return;
  Stamp first = Now(warp, touch.kind);
  if (listed_count_) NoteListedReads();
  written_ = true;
  if (InWords(touch) && together(*this, touch, first, values)) return;
  for (int lane : Each(touch.lanes)) {
    const char* value = values + lane * touch.bytes;
    CheckWrite(warp, touch.base + touch.offsets[lane], touch.bytes, first + lane, value);
    // The next lane may store the same value to the same place.
    std::memcpy(memory + touch.offsets[lane], value, touch.bytes);
  }
}

void Races::Land(const Warp& warp, int lane, uint32_t offset, uint32_t bytes) {
  if (!enabled()) return;
  Stamp now = Now(warp, kWeak) + lane;
  --pending_;
  for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + bytes; ++cell) {
    Stamp& write = writes_[cell];
    if (write >= kInFlight) write = (write ^ now) & kThread ? now | kRepeatedBit : now;
  }
}

void Races::Report(const Warp& warp, size_t cell, Stamp earlier, bool earlier_wrote, Stamp now,
                   bool writes) const {
  const char* byte = block_.shared.data() + (cell << cell_shift_);
  const Region* variable = &block_.shared_variables.back();
  while (variable->data > byte) --variable;
  const Label& label = *variable->label;
  std::string message = Concat(
      "race in shared memory: this thread ", writes ? "writes " : "reads ",
      NameElement(label, byte - variable->data, label.element_size > 8 ? 1 << cell_shift_ : 8),
      ", which thread ", block_.NameThread(earlier & kThread));
  if (earlier >= kInFlight) {
    warp.Fault(now % kLanes,
               message + " is still copying to. Wait for the asynchronous copy first.");
  }
  std::string line =
      block_.launch.program.Where(places_[(earlier >> kTimeShift) - order.block_time()]);
  bool same_warp = (earlier & kThread) / kLanes == warp.index;
  warp.Fault(now % kLanes,
             Concat(message, earlier_wrote ? " wrote" : " read", line.empty() ? "" : " at ", line,
                    ", with no barrier in between. Put __syncthreads()",
                    same_warp ? " or __syncwarp()" : "", " between the two accesses."));
}

}  // namespace jaxkern::cpu
