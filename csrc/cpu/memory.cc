// Regions, and the words for an access that misses one.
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

int64_t ElementSize(const Label& label, int64_t access_bytes) {
  return label.is_buffer ? label.element_size : std::min(label.element_size, access_bytes);
}

std::string DescribeSize(const Span& span, int64_t access_bytes, bool batched) {
  const Label& label = *span.label;
  int64_t element = ElementSize(label, access_bytes);
  if (label.name.empty()) return Concat("which has ", span.size, " bytes");
  if (label.is_buffer) {
    return Concat("but `", label.name, "` has ", span.size / element, " elements of ", label.kind,
                  batched ? " in each example" : "");
  }
  return Concat("but `", label.name, "` has ", span.size / element, " elements of ", element,
                " bytes (", span.size, " bytes of ", label.kind, ")");
}

std::string DescribeUnmapped(const Warp& warp, Space space, uint64_t address) {
  uint64_t number = Regions::Number(address);
  std::string hex = Concat(std::hex, "0x", address);
  if (space == Space::kShared || number == kSharedRegion) {
    return Concat("at ", hex, ", which is in no shared variable. Check the pointer and its index.");
  }
  if (number == 0) return Concat("through a null pointer, at address ", hex, ".");
  if (number - kFirstFrame <= kMaxDepth) {
    return "of the local memory of a function that has returned.";
  }
  const std::vector<Region>& regions = warp.block.memory->regions;
  if (number < regions.size() && regions[number].label && !regions[number].data)
    return "of memory that has been freed.";
  return Concat("through a wild pointer: ", hex,
                " is in no argument or variable. Check the pointer and its index.");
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

std::string NameElement(const Label& label, int64_t offset, int64_t access_bytes) {
  if (label.name.empty()) return Concat("byte ", offset, " of ", label.kind);
  int64_t size = ElementSize(label, access_bytes), rest = (offset % size + size) % size;
  return Concat(label.name, "[", (offset - rest) / size, "]",
                rest ? Concat(" plus ", rest, " bytes") : "");
}

void AccessFault(const Warp& warp, int lane, const Access& access, uint64_t address) {
  constexpr const char* kVerbs[] = {"read", "write", "atomic write"};
  const char* verb = kVerbs[access.kind];
  Space space = access.address.space;
  Span span = Resolve(warp, space, address);
  int64_t offset = address - span.start;
  int64_t reach =
      (span.space == Space::kShared ? SharedVariables::kStagger : Regions::kStagger) / 6 * 5;
  if (span.space == Space::kGeneric || offset < -reach || offset > int64_t(span.size) + reach) {
    warp.Fault(lane, Concat("out-of-bounds ", verb, " ", DescribeUnmapped(warp, space, address)));
  }
  std::string element = NameElement(*span.label, offset, access.element_bytes);
  std::string what =
      Concat(verb, " of ", access.bytes, access.bytes > 1 ? " bytes" : " byte", " at ", element);
  std::string size = DescribeSize(span, access.element_bytes, !warp.block.launch.batch.empty());
  if (uint64_t(offset) > span.size || span.size - offset < access.bytes) {
    bool dynamic = span.label->kind.starts_with("dynamic");
    warp.Fault(lane, Concat("out-of-bounds ", what, ", ", size, ". Check the index",
                            dynamic ? ", and `shared` in the launch." : "."));
  }
  if (offset % access.alignment) {
    warp.Fault(lane, Concat("misaligned ", what, ", byte ", offset, " of ", span.size,
                            ". Its address must be a multiple of ", access.alignment, "."));
  }
  if (access.kind != Access::kRead && !span.writable) {
    warp.Fault(lane, span.label->is_buffer
                         ? Concat("write to an input: ", what, ", where `", span.label->name,
                                  "` has ", span.size / span.label->element_size,
                                  " elements. To change it, pass jk.inout for a pointer that "
                                  "is not const.")
                         : Concat(what, ", which is ", span.label->kind, " and read-only."));
  }
  warp.Fault(lane, Concat(what, " by an instruction for ", NameSpace(space),
                          " memory, but it is in ", NameSpace(span.space), " memory."));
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
