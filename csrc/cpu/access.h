// Checks the addresses of an access, and finds the host's memory for them.
#pragma once

#include "cpu/binder.h"
#include "cpu/block.h"

namespace jaxkern::cpu {

struct Access {
  enum Kind : uint8_t { kRead, kWrite, kAtomic };

  Address address;
  Kind kind;
  uint32_t bytes, alignment;
  uint32_t element_bytes;
};

// The region that owns an address of that space. It is empty if there is none.
Span Resolve(const Warp& warp, Space space, uint64_t address);

[[noreturn]] void AccessFault(const Warp& warp, int lane, const Access& access, uint64_t address);

// Such as "x[12]". Variables in PTX have no type, so the size of an access helps to guess it.
std::string NameElement(const Label& label, int64_t offset, int64_t access_bytes);

inline bool Permits(const Span& span, const Access& access) {
  Space space = access.address.space;
  bool reachable = space == Space::kGeneric || space == span.space ||
                   (space == Space::kParam && span.space == Space::kLocal);
  return reachable && span.size >= access.bytes && (span.writable || access.kind == Access::kRead);
}

// Calls `visit(span, offsets, lanes)` for each region that the lanes reach, or faults. The offsets
// are from `span.data`, and are valid for all 32 lanes. `Bits` is the type of an address.
template <class Bits, class Visit>
void ForEachSpan(const Warp& warp, const Access& access, Mask lanes, Visit visit) {
  const Bits* bases = warp.Get<Bits>(access.address.base);
  while (lanes) {
    int first = First(lanes);
    Bits address = bases[first] + Bits(access.address.offset);
    Span span = Resolve(warp, access.address.space, address);
    Bits shift = access.address.offset - span.start;
    Bits last = span.size - access.bytes, misalignment = access.alignment - 1;
    alignas(64) Bits offsets[kLanes];
    Mask inside = lanes & Where([&](int i) {
                    Bits offset = bases[i] + shift;
                    bool good = (offset <= last) & ((offset & misalignment) == 0);
                    offsets[i] = offset & -Bits(good);
                    return good;
                  });
    if (!(inside >> first & 1) || !Permits(span, access)) [[unlikely]] {
      AccessFault(warp, first, access, address);
    }
    if (span.lane_stride) {
      for (int i = 0; i < kLanes; ++i) offsets[i] += i * span.lane_stride;
    }
    visit(span, offsets, inside);
    lanes &= ~inside;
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
