// Regions, and what is wrong with an access that misses one.
#include "cpu/memory.h"

#include <algorithm>
#include <cstring>

#include "cpu/access.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

const Label kLocalLabel{"", "local memory", 16};

void FillWithPoison(char* data, size_t bytes) {
  for (; bytes >= sizeof(Row); data += sizeof(Row), bytes -= sizeof(Row)) {
    JAXKERN_INDEPENDENT
    for (int i = 0; i < kLanes; ++i) std::memcpy(data + 4 * i, &kPoison, 4);
  }
  for (size_t i = 0; i < bytes; ++i) data[i] = kPoison >> i % 4 * 8;
}

const char* NameSpace(Space space) {
  constexpr const char* kNames[] = {"generic", "global", "constant",
                                    "shared",  "local",  "parameter"};
  return kNames[int(space)];
}

Stray ClassifyUnmapped(const Warp& warp, Space space, uint64_t address) {
  uint64_t number = Regions::Number(address);
  if (space == Space::kShared || number == kSharedRegion) return Stray::kShared;
  if (number == 0) return Stray::kNull;
  if (number - kFirstFrame <= kMaxDepth) return Stray::kReturned;
  const std::vector<Region>& regions = warp.block.memory->regions;
  bool is_freed = number < regions.size() && regions[number].label && !regions[number].data;
  return is_freed ? Stray::kFreed : Stray::kWild;
}

}  // namespace

Region& Memory::Allocate(uint64_t size, Space space, bool writable, const Label* label) {
  owned.resize(regions.size());
  char* data = owned.emplace_back(static_cast<char*>(std::calloc(size + 1, 1))).get();
  Check(data, "there is not enough memory for the ", size, " bytes of `", label->name, "`.");
  return regions.emplace_back(Region{data, size, space, writable, label});
}

void Poison(void* data, size_t bytes) {
  static const auto fill = Fast<&FillWithPoison>();
  fill(static_cast<char*>(data), bytes);
}

Span ResolveLocal(const Warp& warp, uint64_t depth, uint64_t address) {
  Frame* frame = &warp.frame();
  while (frame->depth > depth) frame = frame->caller;
  uint64_t start = Regions::Start(kFirstFrame + frame->depth);
  uint64_t number = LocalVariables::Number(address - start);
  if (number >= frame->function->locals.size()) return {};
  Local local = frame->function->locals[number];
  return {{frame->local.data() + local.offset, local.size, Space::kLocal, true, &kLocalLabel},
          start + LocalVariables::Start(number),
          frame->function->local_bytes};
}

// A window has room for these reaches on both sides of its region.
static_assert(kSharedReach < SharedVariables::kStagger && kReach < Regions::kStagger);

void AccessFault(const Warp& warp, int lane, const Access& access, uint64_t address) {
  Space space = access.address.space;
  Span span = Resolve(warp, space, address);
  int64_t offset = address - span.start,
          reach = span.space == Space::kShared ? kSharedReach : kReach;
  if (span.space == Space::kGeneric || offset < -reach || offset > int64_t(span.size) + reach) {
    warp.Fault(lane, DescribeStray(access.kind, ClassifyUnmapped(warp, space, address),
                                   Concat("0x", std::hex, address)));
  }
  Attempt attempt{access.kind, access.bytes, access.alignment, access.element_bytes};
  std::string miss = DescribeMiss(attempt, *span.label, offset, span.size, span.writable,
                                  !warp.block.launch.batch.empty());
  if (!miss.empty()) warp.Fault(lane, miss);
  warp.Fault(lane,
             Concat(NameAttempt(attempt, *span.label, offset), " by an instruction for ",
                    NameSpace(space), " memory, but it is in ", NameSpace(span.space), " memory."));
}

uint64_t LaneAddress(const Warp& warp, int lane, const Address& address) {
  return address.base.wide ? warp.Get<uint64_t>(address.base)[lane] + address.offset
                           : uint32_t(warp.Get(address.base)[lane] + address.offset);
}

Target Locate(const Warp& warp, int lane, const Access& access, uint64_t address) {
  Space space = access.address.space;
  Span span = Resolve(warp, space, address);
  uint64_t offset = address - span.start;
  if (!Permits(span, access) || offset > span.size - access.bytes ||
      offset & (access.alignment - 1)) {
    AccessFault(warp, lane, access, address);
  }
  return {span.data + offset + lane * span.lane_stride,
          space == Space::kShared ? kSharedWindow + address : address, span.space};
}

void ReadBytes(Warp& warp, int lane, const Target& target, void* to, uint32_t bytes,
               Races::Kind kind) {
  if (target.space == Space::kShared) {
    warp.block.races.Read(warp, lane, target.data - warp.block.shared.data(), bytes, kind);
  }
  std::memcpy(to, target.data, bytes);
}

void WriteBytes(Warp& warp, int lane, const Target& target, const void* from, uint32_t bytes,
                Races::Kind kind) {
  if (target.space == Space::kShared) {
    warp.block.races.Write(warp, lane, target.data - warp.block.shared.data(), bytes, kind,
                           static_cast<const char*>(from));
  }
  std::memcpy(target.data, from, bytes);
}

Order TakeOrder(Binder& b) {
  int order = b.TakeOne({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"});
  b.TakeOne({"cta", "gpu", "sys"});
  return {order > 0, order > 3};
}

void Declare(Binder& b, const Access& access, bool strong) {
  Space space = access.address.space;
  Program& program = b.program;
  if (access.kind != Access::kRead && (space == Space::kShared || space == Space::kGeneric)) {
    program.narrowest_store = std::min(program.narrowest_store, access.bytes);
  }
  program.blocks_interact |= strong && (space == Space::kGlobal || space == Space::kGeneric);
}

}  // namespace jaxkern::cpu
