// Checks the addresses of an access, and finds the host's memory for them.
#pragma once

#include "cpu/binder.h"
#include "cpu/block.h"

namespace jaxkern::cpu {

struct Access {
  using Kind = Attempt::Kind;
  static constexpr Kind kRead = Kind::kRead, kWrite = Kind::kWrite, kAtomic = Kind::kAtomic;

  Address address;
  Kind kind;
  uint32_t bytes, alignment;
  uint32_t element_bytes;
};

Span ResolveLocal(const Warp& warp, uint64_t depth, uint64_t address);

// The region that owns an address of that space. It is empty if there is none.
inline Span Resolve(const Warp& warp, Space space, uint64_t address) {
  uint64_t number = Regions::Number(address);
  if (space == Space::kShared || number == kSharedRegion) {
    uint64_t window = space == Space::kShared ? 0 : kSharedWindow;
    number = SharedVariables::Number(address - window);
    if (number >= warp.block.shared_variables.size()) return {};
    return {warp.block.shared_variables[number], window + SharedVariables::Start(number)};
  }
  const std::vector<Region>& regions = warp.block.memory->regions;
  if (number < regions.size()) return {regions[number], Regions::Start(number)};
  return number >= kFirstFrame ? ResolveLocal(warp, number - kFirstFrame, address) : Span();
}

[[noreturn]] void AccessFault(const Warp& warp, int lane, const Access& access, uint64_t address);

inline bool Permits(const Span& span, const Access& access) {
  Space space = access.address.space;
  bool reachable =
      space == Space::kGeneric || space == span.space ||
      (space == Space::kParam && span.space == Space::kLocal) ||
      (space == Space::kGlobal && (span.space == Space::kConst || span.space == Space::kParam));
  return reachable && span.size >= access.bytes && (span.writable || access.kind == Access::kRead);
}

// Calls `visit(span, offsets, lanes, pattern)` for each region that the lanes reach, or faults.
// The offsets are from `span.data`, and are valid for all 32 lanes. `Bits` is the type of an
// address. This is the interpreter's hottest check, so it makes one pass over the lanes.
template <class Bits, class Visit>
void ForEachSpan(const Warp& warp, const Access& access, Mask lanes, Visit visit) {
  constexpr Bits kOutside = 1, kDiffers = 2, kSkips = 4;
  const Bits* bases = warp.Get<Bits>(access.address.base);
  for (Mask group = lanes; lanes;) {
    int first = First(group);
    Bits address = bases[first] + Bits(access.address.offset);
    const Span span =
        Resolve(warp, sizeof(Bits) == 4 ? Space::kShared : access.address.space, address);
    Bits shift = access.address.offset - span.start, own = address - span.start;
    Bits last = span.size - access.bytes, misalignment = access.alignment - 1;
    auto outside = [&](Bits offset) { return (offset > last) | ((offset & misalignment) != 0); };
    if (!Permits(span, access) || outside(own)) [[unlikely]] {
      AccessFault(warp, first, access, address);
    }
    alignas(64) Bits offsets[kLanes];
    Bits findings = 0, step = access.bytes, start = own - first * step, expected = start;
    if (access.address.base.bank == Value::kConstant || std::has_single_bit(group)) {
      for (Bits& offset : offsets) offset = own;
    } else {
      JAXKERN_INDEPENDENT
      for (int i = 0; i < kLanes; ++i, expected += step) {
        Bits idle = -Bits((group & kLaneBits[i]) == 0);
        Bits offset = offsets[i] = ((bases[i] + shift) & ~idle) | (own & idle);
        findings |= (-Bits(outside(offset)) & kOutside) | (-Bits(offset != own) & kDiffers) |
                    (-Bits(offset != expected) & ~idle & kSkips);
      }
    }
    if (findings & kOutside) [[unlikely]] {
      group &= ~Where([&](int i) { return outside(offsets[i]); });
      continue;
    }
    Pattern pattern = Pattern::kScattered;
    if (span.lane_stride) {
      for (int i = 0; i < kLanes; ++i) offsets[i] += i * span.lane_stride;
    } else if (!(findings & kDiffers)) {
      pattern = Pattern::kSame;
    } else if (!(findings & kSkips) && start <= own && start + (kLanes - 1) * step <= last) {
      pattern = Pattern::kConsecutive;
      offsets[0] = start;
    }
    visit(span, offsets, group, pattern);
    group = lanes &= ~group;
  }
}

// One lane's checked access, for the instructions that need not be quick.
struct Target {
  char* data;
  uint64_t address;  // generic
  Space space;
};

uint64_t LaneAddress(const Warp& warp, int lane, const Address& address);
Target Locate(const Warp& warp, int lane, const Access& access, uint64_t address);
inline Target Locate(const Warp& warp, int lane, const Access& access) {
  return Locate(warp, lane, access, LaneAddress(warp, lane, access.address));
}

// These copy, and tell the race detector.
void ReadBytes(Warp& warp, int lane, const Target& target, void* to, uint32_t bytes,
               Races::Kind kind = Races::kWeak);
void WriteBytes(Warp& warp, int lane, const Target& target, const void* from, uint32_t bytes,
                Races::Kind kind = Races::kWeak);

// The memory order of an instruction.
struct Order {
  bool strong = false, releases = false;
};

Order TakeOrder(Binder& b);
// Tells the program what an access means for all of its launches.
void Declare(Binder& b, const Access& access, bool strong);

}  // namespace jaxkern::cpu
