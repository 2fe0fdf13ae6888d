// Vector clocks between the threads of a block.
#include "cpu/ordering.h"

#include <algorithm>

#include "cpu/warp.h"

namespace jaxkern::cpu {

void Ordering::Allocate(uint32_t threads) {
  clocks_.resize((threads + kLanes - 1) / kLanes * kLanes);
  fenced_.resize(clocks_.size());
}

void Ordering::Forget() {
  block_time_ = ++time_;
  touched_ = false;
  if (!std::exchange(has_clocks_, false)) return;
  std::ranges::fill(clocks_, nullptr);
  std::ranges::fill(fenced_, nullptr);
  std::ranges::fill(arrivals_, nullptr);
  published_.clear();
}

void Ordering::Restart() {
  time_ = 0;
  std::ranges::fill(warp_times_, 0);
  Forget();
}

bool Ordering::Before(uint32_t thread, uint32_t time, uint32_t later_thread) const {
  uint32_t warp = later_thread / kLanes;
  if (thread / kLanes == warp && time < warp_times_[warp]) return true;
  const SharedClock& clock = clocks_[later_thread];
  return clock && time < (*clock)[thread];
}

// Adds to `clock` all that these lanes have done or come after.
void Ordering::AddKnowledge(Clock& clock, uint32_t warp, Mask lanes) const {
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

std::shared_ptr<Ordering::Clock> Ordering::NewClock() {
  ++time_;
  has_clocks_ = true;
  return std::make_shared<Clock>(clocks_.size());
}

Ordering::SharedClock Ordering::Release(uint32_t warp, Mask lanes) {
  std::shared_ptr<Clock> clock = NewClock();
  AddKnowledge(*clock, warp, lanes);
  return clock;
}

Ordering::SharedClock Ordering::Latest(const SharedClock& a, const SharedClock& b) {
  if (!a || !b || a == b) return a ? a : b;
  if (a == last_join_[0] && b == last_join_[1]) return last_join_[2];
  auto latest = std::make_shared<Clock>(*a);
  for (size_t i = 0; i < b->size(); ++i) (*latest)[i] = std::max((*a)[i], (*b)[i]);
  last_join_ = {a, b, *latest == *a ? a : *latest == *b ? b : latest};
  return last_join_[2];
}

void Ordering::Join(const Warp& warp, Mask lanes) {
  if (lanes == warp.alive()) {
    warp_times_[warp.index] = ++time_;
    auto differs = [&](int lane) { return clocks_[warp.Thread(lane)] != clocks_[warp.Thread(0)]; };
    if (!has_clocks_ || !Where(differs)) return;
  }
  SharedClock clock = Release(warp.index, lanes);
  for (int lane : Each(lanes)) clocks_[warp.Thread(lane)] = clock;
}

void Ordering::Arrive(const Warp& warp, uint32_t barrier) {
  if (touched_) arrivals_[barrier] = Latest(arrivals_[barrier], Release(warp.index, kAllLanes));
}

void Ordering::Pass(uint32_t barrier, Mask warps) {
  if (!touched_) return;
  std::shared_ptr<Clock> clock = NewClock();
  if (SharedClock arrived = std::move(arrivals_[barrier])) *clock = *arrived;
  for (int warp : Each(warps)) AddKnowledge(*clock, warp, kAllLanes);
  for (int warp : Each(warps)) std::fill_n(clocks_.begin() + warp * kLanes, kLanes, clock);
}

void Ordering::Fence(const Warp& warp, Mask lanes) {
  if (!touched_) return;
  SharedClock clock = Release(warp.index, lanes);
  for (int lane : Each(lanes)) fenced_[warp.Thread(lane)] = clock;
}

void Ordering::Publish(uint32_t thread, uint64_t address) {
  if (!has_clocks_ || !fenced_[thread]) return;
  SharedClock& clock = published_[address / 8];
  clock = Latest(clock, fenced_[thread]);
}

void Ordering::Acquire(uint32_t thread, uint64_t address) {
  if (!has_clocks_) return;
  auto found = published_.find(address / 8);
  if (found != published_.end()) clocks_[thread] = Latest(clocks_[thread], found->second);
}

}  // namespace jaxkern::cpu
