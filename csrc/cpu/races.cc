// The shadow of shared memory, and the order between threads.
#include "cpu/races.h"

#include <algorithm>
#include <cstring>

#include "cpu/access.h"
#include "cpu/block.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr size_t kMaxListedReads = 1024;
constexpr uint32_t kNever = ~uint32_t{0};  // the time of a pending write

}  // namespace

void Races::Allocate() {
  const Launch& launch = block_.launch;
  if (launch.settings.races == Settings::kOff || launch.Threads() == 1) return;
  within_warps_ = launch.settings.races == Settings::kBetweenThreads;
  cell_shift_ = std::countr_zero(launch.program.narrowest_store);
  for (auto* stamps : {&writes_, &reads_, &other_reads_}) {
    stamps->resize(block_.shared.size() >> cell_shift_);
  }
  clocks_.resize((launch.Threads() + kLanes - 1) / kLanes * kLanes);
  fenced_.resize(clocks_.size());
}

void Races::Start() {
  if (pending_) std::ranges::fill(writes_, Stamp());
  pending_ = 0;
  std::ranges::fill(arrivals_, nullptr);
  Forget();
}

void Races::Tick() {
  if (++time_ < kNever - 1) return;
  for (auto* stamps : {&writes_, &reads_, &other_reads_}) std::ranges::fill(*stamps, Stamp());
  std::ranges::fill(warp_times_, 0);
  time_ = 0;
  Start();
}

// Puts all accesses so far before all that follow.
void Races::Forget() {
  Tick();
  block_time_ = time_;
  listed_.clear();
  written_ = touched_ = pending_ > 0;
  if (!std::exchange(has_clocks_, false)) return;
  std::ranges::fill(clocks_, nullptr);
  std::ranges::fill(fenced_, nullptr);
  published_.clear();
}

Races::Stamp Races::Now(const Warp& warp, int lane, Kind kind) const {
  uint32_t place = warp.place();
  return {time_, warp.Thread(lane), kind, false, place >> 19 ? 0 : place};
}

bool Races::Ordered(Stamp earlier, Stamp now) const {
  if (earlier.time < block_time_ || earlier.thread == now.thread) return true;
  uint32_t warp = now.thread / kLanes;
  // A volatile access is taken as a sign of code that relies on a warp running in step.
  if (earlier.thread / kLanes == warp && (earlier.time < warp_times_[warp] || !within_warps_ ||
                                          earlier.kind == kStrong || now.kind == kStrong)) {
    return true;
  }
  const SharedClock& clock = clocks_[now.thread];
  return clock && earlier.time < (*clock)[earlier.thread];
}

bool Races::Conflict(Stamp earlier, Stamp now) const {
  return !Ordered(earlier, now) && !(earlier.kind == kStrong && now.kind == kStrong);
}

void Races::NoteRead(size_t cell, Stamp now) {
  Stamp &last = reads_[cell], &other = other_reads_[cell];
  // A read by another warp is the more likely to race with what this warp writes later.
  if (last.thread != now.thread && last.time >= block_time_ &&
      (other.time < block_time_ || last.thread / kLanes != now.thread / kLanes ||
       other.thread / kLanes == now.thread / kLanes)) {
    other = last;
  }
  last = now;
}

void Races::NoteListedReads() {
  for (const ListedRead& read : listed_) {
    for (int lane : Each(read.lanes)) {
      Stamp stamp = read.stamp;
      stamp.thread += lane;
      uint32_t offset = read.base + read.offsets[lane];
      for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + read.bytes; ++cell) {
        NoteRead(cell, stamp);
      }
    }
  }
  listed_.clear();
}

void Races::CheckRead(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now) {
  for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + bytes; ++cell) {
    Stamp write = writes_[cell];
    if (write.kind == kPending || (!write.repeated && Conflict(write, now))) {
      Report(warp, cell, write, true, now, false);
    }
    NoteRead(cell, now);
  }
}

void Races::Read(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind) {
  if (!enabled()) return;
  touched_ = true;
  CheckRead(warp, offset, bytes, Now(warp, lane, kind));
}

void Races::ReadAll(const Warp& warp, Mask lanes, uint32_t base, const uint32_t* offsets,
                    uint32_t bytes, Kind kind) {
  if (!enabled()) return;
  touched_ = true;
  Stamp first = Now(warp, 0, kind);
  if (!written_) {
    if (listed_.size() == kMaxListedReads) NoteListedReads();
    ListedRead& read = listed_.emplace_back();
    std::copy_n(offsets, kLanes, read.offsets);
    read.stamp = first;
    read.lanes = lanes;
    read.base = base;
    read.bytes = bytes;
    return;
  }
  for (int lane : Each(lanes)) {
    Stamp now = first;
    now.thread += lane;
    CheckRead(warp, base + offsets[lane], bytes, now);
  }
}

void Races::CheckWrite(const Warp& warp, uint32_t offset, uint32_t bytes, Stamp now,
                       const char* value) {
  size_t cell_bytes = size_t{1} << cell_shift_;
  for (size_t at = 0; at < bytes; at += cell_bytes) {
    size_t cell = (offset + at) >> cell_shift_;
    Stamp& write = writes_[cell];
    const char* old = block_.shared.data() + offset + at;
    if (write.kind != kPending && std::equal(old, old + cell_bytes, value + at)) {
      // It changes nothing, so it races only with a later change, as a read does.
      write.repeated |= Conflict(write, now);
      NoteRead(cell, now);
      continue;
    }
    if (write.kind != kPending && Conflict(write, now)) Report(warp, cell, write, true, now, true);
    for (Stamp read : {reads_[cell], other_reads_[cell]}) {
      if (Conflict(read, now)) Report(warp, cell, read, false, now, true);
    }
    write = now;
    if (now.kind == kPending) write.time = kNever;
  }
}

void Races::Write(const Warp& warp, int lane, uint32_t offset, uint32_t bytes, Kind kind,
                  const char* value) {
  if (!enabled()) return;
  if (!listed_.empty()) NoteListedReads();
  written_ = touched_ = true;
  pending_ += kind == kPending;
  CheckWrite(warp, offset, bytes, Now(warp, lane, kind), value);
}

void Races::Land(const Warp& warp, int lane, uint32_t offset, uint32_t bytes) {
  if (!enabled()) return;
  pending_ -= pending_ > 0;
  for (size_t cell = offset >> cell_shift_; cell << cell_shift_ < offset + bytes; ++cell) {
    Stamp& write = writes_[cell];
    if (write.kind != kPending) continue;
    write.time = time_;
    write.kind = kWeak;
    write.repeated = write.thread != warp.Thread(lane);
  }
}

void Races::Report(const Warp& warp, size_t cell, Stamp earlier, bool earlier_wrote, Stamp now,
                   bool writes) const {
  const char* byte = block_.shared.data() + (cell << cell_shift_);
  const Region* variable = &block_.shared_variables.back();
  while (variable->data > byte) --variable;
  std::string line = block_.launch.program.Where(earlier.place);
  bool same_warp = earlier.thread / kLanes == now.thread / kLanes;
  warp.Fault(
      now.thread % kLanes,
      Concat("race in shared memory: this thread ", writes ? "writes " : "reads ",
             NameElement(*variable->label, byte - variable->data,
                         variable->label->element_size > 8 ? 1 << cell_shift_ : 8),
             ", which thread ", block_.NameThread(earlier.thread),
             earlier.kind == kPending ? " is copying to"
             : earlier_wrote          ? " wrote"
                                      : " read",
             line.empty() ? "" : " at ", line,
             earlier.kind == kPending
                 ? ". Wait for the asynchronous copy first."
                 : Concat(", with no barrier in between. Put __syncthreads()",
                          same_warp ? " or __syncwarp()" : "", " between the two accesses.")));
}

// Adds to `clock` all that these lanes have done or come after.
void Races::AddKnowledge(Clock& clock, uint32_t warp, Mask lanes) const {
  const Clock* added = nullptr;
  for (int lane = 0; lane < kLanes; ++lane) {
    uint32_t thread = warp * kLanes + lane;
    bool member = lanes >> lane & 1;
    clock[thread] = std::max(clock[thread], member ? time_ : warp_times_[warp]);
    if (!member || !clocks_[thread] || clocks_[thread].get() == added) continue;
    added = clocks_[thread].get();
    for (size_t i = 0; i < clock.size(); ++i) clock[i] = std::max(clock[i], (*added)[i]);
  }
}

Races::SharedClock Races::Release(uint32_t warp, Mask lanes) {
  Tick();
  has_clocks_ = true;
  auto clock = std::make_shared<Clock>(clocks_.size());
  AddKnowledge(*clock, warp, lanes);
  return clock;
}

Races::SharedClock Races::Join(const SharedClock& a, const SharedClock& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto joined = std::make_shared<Clock>(*a);
  for (size_t i = 0; i < b->size(); ++i) (*joined)[i] = std::max((*a)[i], (*b)[i]);
  return *joined == *a ? a : *joined == *b ? b : joined;
}

void Races::Meet(const Warp& warp, Mask lanes) {
  if (!touched_) return;
  bool whole = lanes == warp.alive();
  if (whole) {
    Tick();
    warp_times_[warp.index] = time_;
  }
  auto differs = [&](int lane) { return clocks_[warp.Thread(lane)] != clocks_[warp.Thread(0)]; };
  if (whole && !(has_clocks_ && Where(differs))) return;
  SharedClock clock = Release(warp.index, lanes);
  for (int lane : Each(lanes)) clocks_[warp.Thread(lane)] = clock;
}

void Races::Arrive(const Warp& warp, uint32_t barrier, bool waits) {
  // What a waiting warp knows is gathered when it passes, if that is needed at all.
  if (waits || !touched_) return;
  arrivals_[barrier] = Join(arrivals_[barrier], Release(warp.index, kAllLanes));
}

void Races::Pass(uint32_t barrier, Mask warps, bool whole_block) {
  SharedClock arrived = std::move(arrivals_[barrier]);
  if (!touched_) return;
  if (whole_block) return Forget();
  Tick();
  has_clocks_ = true;
  auto clock = std::make_shared<Clock>(arrived ? *arrived : Clock(clocks_.size()));
  for (int warp : Each(warps)) AddKnowledge(*clock, warp, kAllLanes);
  for (int warp : Each(warps)) std::fill_n(clocks_.begin() + warp * kLanes, kLanes, clock);
}

void Races::Fence(const Warp& warp, Mask lanes) {
  if (!touched_) return;
  SharedClock clock = Release(warp.index, lanes);
  for (int lane : Each(lanes)) fenced_[warp.Thread(lane)] = clock;
}

void Races::Publish(uint32_t thread, uint64_t address) {
  if (!has_clocks_ || !fenced_[thread]) return;
  SharedClock& clock = published_[address / 8];
  clock = Join(clock, fenced_[thread]);
}

void Races::Acquire(uint32_t thread, uint64_t address) {
  if (!has_clocks_) return;
  auto found = published_.find(address / 8);
  if (found != published_.end()) clocks_[thread] = Join(clocks_[thread], found->second);
}

}  // namespace jaxkern::cpu
