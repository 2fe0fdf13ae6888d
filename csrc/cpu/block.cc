// Runs the warps of a block in turn, and words its faults.
#include "cpu/block.h"

#include <algorithm>

#include "fail.h"

namespace jaxkern::cpu {
namespace {

constexpr uint32_t kTicksBetweenWatches = 256;

Launch::Dim3 Unravel(uint64_t index, const Launch::Dim3& sizes) {
  return {uint32_t(index % sizes[0]), uint32_t(index / sizes[0] % sizes[1]),
          uint32_t(index / sizes[0] / sizes[1])};
}

}  // namespace

Block::Block(const Launch& launch, std::function<std::string()> watch)
    : launch(launch), races(*this), watch_(std::move(watch)) {
  warps_.reserve((launch.Threads() + kLanes - 1) / kLanes);
  for (uint32_t warp = 0; warp * kLanes < launch.Threads(); ++warp) {
    warps_.emplace_back(*this, warp);
  }
  auto size_of = [&](uint32_t variable) -> uint64_t {
    int64_t size = launch.program.variables[variable].size;
    return size ? size : launch.dynamic_shared;
  };
  auto padded = [](uint64_t size) { return (size + 31) / 32 * 32; };
  uint64_t bytes = 0;
  for (uint32_t variable : launch.program.shared) bytes += padded(size_of(variable));
  Check(bytes < SharedVariables::kMaxSize, launch.name, " asks for ", bytes,
        " bytes of shared memory, which no GPU has.");
  shared.resize(bytes);
  shared_variables.emplace_back();
  char* data = shared.data();
  for (uint32_t variable : launch.program.shared) {
    shared_variables.push_back(
        {data, size_of(variable), Space::kShared, true, &launch.labels[variable]});
    data += padded(size_of(variable));
  }
  races.Allocate();
}

void Block::Start(Memory& example, uint64_t number) {
  memory = &example;
  index = Unravel(number, launch.grid);
  clock = polls_ = repeats_ = 0;
  Poison(shared.data(), shared.size());
  for (size_t i = 0; i < launch.program.shared.size(); ++i) {
    const std::string& initial = launch.program.variables[launch.program.shared[i]].initial;
    std::ranges::copy(initial, shared_variables[i + 1].data);
  }
  copies.clear();
  races.Start();
  if (std::exchange(at_barriers_, 0)) std::ranges::fill(barriers_, Barrier());
  live_warps_ = warps_.size();
  for (Warp& warp : warps_) warp.Start();
}

bool Block::Run(uint64_t patience) {
  while (live_warps_) {
    if (!Warp::TakeTurns(warps_)) Deadlock();
    if (repeats_ >= patience && live_warps_) {
      repeats_ = 0;
      return false;
    }
  }
  return true;
}

[[gnu::noinline]] void Block::Watch(const Warp& warp, Mask lanes) {
  fuel_ = kTicksBetweenWatches;
  if (std::string reason = watch_(); !reason.empty()) warp.Fault(First(lanes), reason);
}

void Block::PollGlobal(uint64_t address, uint64_t value) {
  if (address == polled_address_ && polls_) {
    repeats_ = value == polled_value_ ? repeats_ + 1 : 0;
    polled_value_ = value;
  }
  if (std::has_single_bit(++polls_)) {
    polled_address_ = address;
    polled_value_ = value;
  }
}

bool Block::Arrive(Warp& warp, int lane, uint32_t id, uint32_t threads, bool waits,
                   uint32_t votes) {
  if (id >= kBarriers || threads % kLanes) {
    warp.Fault(lane,
               Concat("invalid barrier ", id, " for ", threads, " threads. Barriers are 0 to ",
                      kBarriers - 1, ", and count threads in multiples of ", kLanes, "."));
  }
  Barrier& barrier = barriers_[id];
  barrier.passed_by |= !waits;
  barrier.tally.threads += std::popcount(warp.alive());
  barrier.tally.votes += votes;

  // What a waiting warp knows is gathered when it passes, if that is needed at all.
  if (!waits) races.order.Arrive(warp, id);
  uint32_t expected = threads / kLanes == warps_.size() ? 0 : threads / kLanes;
  return Enter(barrier, warp, expected, waits) || !waits;
}

void Block::Open(Barrier& barrier) {
  if (!barrier.passed_by && barrier.warps == live_warps_) {
    races.Forget();
  } else {
    races.order.Pass(&barrier - barriers_, barrier.waiting);
  }
  for (int warp : Each(barrier.waiting)) {
    tallies_[warp] = barrier.tally;
    warps_[warp].Release();
  }
  at_barriers_ -= barrier.warps;
  barrier = Barrier();
}

void Block::Retire() {
  if (--live_warps_ == 0 || !at_barriers_) return;
  for (Barrier& barrier : barriers_) TryBarrier(barrier);
}

void Block::Deadlock() const {
  const Warp* first_warp = nullptr;
  const Path* first = nullptr;
  struct Group {
    std::string where;
    uint32_t threads, first;
  };
  std::vector<Group> groups;
  for (const Warp& warp : warps_) {
    for (const Path& path : warp.paths()) {
      uint32_t thread = warp.Thread(First(path.lanes));
      if (!first || thread < first_warp->Thread(First(first->lanes))) {
        first_warp = &warp;
        first = &path;
      }
      std::string line = launch.program.Where(warp.PlaceOf(path.next - 1, path.frame));
      std::string where = Concat(path.meeting->name,
                                 path.meeting->name.starts_with("barrier")
                                     ? ""
                                     : Concat(std::hex, " with mask 0x", path.members),
                                 line.empty() ? "" : " at ", line);
      auto group = std::ranges::find(groups, where, &Group::where);
      if (group == groups.end()) group = groups.insert(group, {where, 0, thread});
      group->threads += std::popcount(path.lanes);
      group->first = std::min(group->first, thread);
    }
  }
  std::ranges::sort(groups, {}, &Group::first);
  std::string message =
      "deadlock: every thread waits for one that will never come. Each barrier needs all the "
      "threads that it counts, and each warp operation all the lanes in its mask.";
  for (const Group& group : groups) {
    message += Concat("\n  ", group.threads, " from thread ", NameThread(group.first),
                      " on wait in ", group.where);
  }
  first_warp->FaultAt(*first, message);
}

Launch::Dim3 Block::ThreadIndex(uint32_t thread) const {
  auto [x, y, z] = launch.block;
  return {thread % x, thread / x % y, thread / x / y};
}

std::string Block::NameThread(uint32_t thread) const { return Triple(ThreadIndex(thread)); }

void Block::Fault(uint32_t thread, uint32_t place, const std::string& message) const {
  const Place& line = launch.program.places[place];
  FailAt({launch.name, line.file, line.line, line.text, index, ThreadIndex(thread), memory->example,
          launch.batch},
         message);
}

}  // namespace jaxkern::cpu
