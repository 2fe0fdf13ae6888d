// atom and red. The lanes of a warp take their turns in order.
#include <cstring>

#include "cpu/access.h"
#include "cpu/float.h"

namespace jaxkern::cpu {
namespace {

enum Kind { kAdd, kMin, kMax, kAnd, kOr, kXor, kIncrement, kDecrement, kExchange, kCompareAndSwap };

uint64_t AddFloats(const Type& type, uint64_t old, uint64_t x, Space space) {
  if (type.wide()) {
    double p = FromLane<double>(old), q = FromLane<double>(x);
    // The units in global memory pass a signalling NaN on as it is.
    if (space != Space::kShared && (p != p || q != q)) return q != q ? x : old;
    return ToLane(p + q);
  }
  if (type == "f32") {
    float p = FromLane<float>(old), q = FromLane<float>(x);
    // Only the units in global memory flush subnormals.
    return ToLane(Canonical(space == Space::kShared ? p + q : Flush(Flush(p) + Flush(q))));
  }
  auto add = [&](uint32_t p, uint32_t q) {
    return IsHalf(type) ? ToHalf(FromHalf(p) + FromHalf(q))
                        : ToBfloat(FromBfloat(p) + FromBfloat(q));
  };
  return add(old, x) | (type.packed() ? add(old >> 16, x >> 16) << 16 : 0);
}

uint64_t Update(Kind kind, const Type& type, uint64_t old, uint64_t x, uint64_t y, Space space) {
  uint64_t flip = uint64_t{type.is_signed()} << (type.bits - 1);
  switch (kind) {
    case kAdd:
      return type.is_float() ? AddFloats(type, old, x, space) : old + x;
    case kMin:
      return (x ^ flip) < (old ^ flip) ? x : old;
    case kMax:
      return (x ^ flip) > (old ^ flip) ? x : old;
    case kAnd:
      return old & x;
    case kOr:
      return old | x;
    case kXor:
      return old ^ x;
    case kIncrement:
      return old >= x ? 0 : old + 1;
    case kDecrement:
      return old == 0 || old > x ? x : old - 1;
    case kExchange:
      return x;
    default:
      return old == x ? y : old;
  }
}

struct Atomic {
  void operator()(Warp& w, Mask lanes) const {
    Races& races = w.block.races;
    bool fenced = !releases;
    if (returns) w.Poll();
    for (int lane : Each(lanes)) {
      Access own = kind == kCompareAndSwap ? WithinArray(w, lane) : access;
      Target target = Locate(w, lane, own);
      if (target.space == Space::kLocal) w.Fault(lane, kLocalAtomicWords);
      uint64_t old = 0;
      std::memcpy(&old, target.data, own.bytes);
      uint64_t updated = Update(kind, type, old, Get(w, x, lane), Get(w, y, lane), target.space);
      races.order.Acquire(w.Thread(lane), target.address);
      WriteBytes(w, lane, target, &updated, own.bytes, Races::kStrong);
      if (updated != old) {
        if (!std::exchange(fenced, true)) races.order.Fence(w, lanes);
        races.order.Publish(w.Thread(lane), target.address);
      }
      if (!returns) continue;
      std::memcpy(w.Get<char>(result) + lane * (result.wide ? 8 : 4), &old, result.wide ? 8 : 4);
      if (target.space != Space::kGlobal) continue;
      if (lane == First(lanes)) w.block.PollGlobal(target.address, old);
      if (kind >= kExchange && updated != old) w.block.Progress();
    }
  }

  // An atomic on a byte is written as a swap of the word around it, which may reach past the end of
  // an array. That is no fault while it leaves the bytes there as they are.
  Access WithinArray(const Warp& w, int lane) const {
    uint64_t address = LaneAddress(w, lane, access.address);
    Span span = Resolve(w, access.address.space, address);
    uint64_t left = span.size - (address - span.start);
    Access own = access;
    if (span.space == Space::kGlobal && left && left < access.bytes && access.bytes <= 4 &&
        !((Get(w, x, lane) ^ Get(w, y, lane)) >> 8 * left)) {
      own.bytes = left;
    }
    return own;
  }

  uint64_t Get(const Warp& w, Value value, int lane) const {
    return value.wide ? w.Get<uint64_t>(value)[lane]
                      : w.Get(value)[lane] & (~0u >> (32 - type.bits));
  }

  Kind kind;
  Type type;
  Access access;
  Value x, y, result;
  bool returns, releases;
};

void BindAtomic(Binder& b) {
  Atomic a{};
  a.kind = Kind(b.NeedOne({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"}));
  // Locks in shared memory work without fences, and are often written so.
  a.releases = TakeOrder(b).releases || a.kind >= kExchange;
  Space space = b.TakeSpace();
  b.TakeCacheHints();
  a.type = b.TakeType({"b16", "b32", "b64", "u32", "u64", "s32", "s64", "f32", "f64", "f16",
                       "f16x2", "bf16", "bf16x2"});
  b.Require(!a.type.is_float() || a.kind == kAdd);
  if (IsHalf(a.type) || IsBfloat(a.type)) b.Take("noftz");
  size_t first = b.opcode() == "atom";
  uint32_t bytes = a.type.bits / 8;
  a.access = {b.ReadAddress(b[first], space), Access::kAtomic, bytes, bytes, bytes};
  a.x = b.Read(first + 1, a.type);
  a.y = a.kind == kCompareAndSwap ? b.Read(first + 2, a.type) : a.x;
  a.returns = first && !b.IsUnused(b[0]);
  if (a.returns) a.result = b.Output(b[0], a.type);
  Declare(b, a.access, true);
  b.Emit(a);
}

}  // namespace

Rules AtomicRules() { return {{"atom", BindAtomic}, {"red", BindAtomic}}; }

}  // namespace jaxkern::cpu
