// ld, st, and the instructions that only advise the caches.
#include <cstring>

#include "cpu/access.h"

namespace jaxkern::cpu {
namespace {

constexpr int kMaxElements = 8;

struct Transfer {
  Access access;
  Order order;
  int count;
  Value registers[kMaxElements];
};

using Mover = void (*)(const Transfer&, Warp&, Mask);

uint64_t GenericStart(const Transfer& t, const Span& span) {
  return span.start + (t.access.address.space == Space::kShared ? kSharedWindow : 0);
}

template <class Bits>
bool Consecutive(const Bits* offsets, Bits step) {
  Bits differences = 0;
  for (int i = 0; i < kLanes; ++i) differences |= offsets[i] ^ (offsets[0] + i * step);
  return !differences;
}

template <class T>
T Peek(const char* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

// A strong read may be part of a wait for another thread.
template <class Bits>
[[gnu::noinline]] void NoteStrongRead(const Transfer& t, Warp& w, const Span& span,
                                      const Bits* offsets, Mask lanes) {
  w.Poll();
  uint64_t start = GenericStart(t, span), first = offsets[First(lanes)], value = 0;
  for (int lane : Each(lanes)) w.block.races.Acquire(w.Thread(lane), start + offsets[lane]);
  if (span.space != Space::kGlobal) return;
  std::memcpy(&value, span.data + first, t.access.element_bytes);
  w.block.PollGlobal(start + first, value);
}

template <class Bits, class T>
void Load(const Transfer& t, Warp& w, Mask active) {
  ForEachSpan<Bits>(w, t.access, active, [&](const Span& span, const Bits* offsets, Mask lanes) {
    if (t.order.strong) NoteStrongRead(t, w, span, offsets, lanes);
    if (span.space == Space::kShared) {
      alignas(64) uint32_t narrow[kLanes];
      for (int i = 0; i < kLanes; ++i) narrow[i] = offsets[i];
      w.block.races.ReadAll(w, lanes, span.data - w.block.shared.data(), narrow, t.access.bytes,
                            t.order.strong ? Races::kStrong : Races::kWeak);
    }
    bool whole = lanes == w.frame().lanes, consecutive = Consecutive<Bits>(offsets, sizeof(T));
    for (int k = 0; k < t.count; ++k) {
      alignas(64) Lane<T> scratch[kLanes];
      Lane<T>* out = whole ? w.Get<Lane<T>>(t.registers[k]) : scratch;
      const char* data = span.data + k * sizeof(T);
      if (consecutive) {
        data += offsets[0];
        JAXKERN_INDEPENDENT
        for (int i = 0; i < kLanes; ++i) out[i] = Peek<T>(data + i * sizeof(T));
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) out[i] = Peek<T>(data + offsets[i]);
      }
      if (!whole) w.Set(t.registers[k], scratch, lanes);
    }
  });
}

template <class Bits, class T>
void Store(const Transfer& t, Warp& w, Mask active) {
  if (t.order.releases) w.block.races.Fence(w, active);
  ForEachSpan<Bits>(w, t.access, active, [&](const Span& span, const Bits* offsets, Mask lanes) {
    if (span.space == Space::kShared || t.order.strong) {
      for (int lane : Each(lanes)) {
        T values[kMaxElements];
        for (int k = 0; k < t.count; ++k) values[k] = w.Get<Lane<T>>(t.registers[k])[lane];
        Target target{span.data + offsets[lane], GenericStart(t, span) + offsets[lane], span.space};
        WriteBytes(w, lane, target, values, t.access.bytes,
                   t.order.strong ? Races::kStrong : Races::kWeak);
        if (t.order.strong) w.block.races.Publish(w.Thread(lane), target.address);
      }
      return;
    }
    for (int k = 0; k < t.count; ++k) {
      const Lane<T>* values = w.Get<Lane<T>>(t.registers[k]);
      char* data = span.data + k * sizeof(T);
      if (sizeof(T) >= 4 && lanes == kAllLanes && Consecutive<Bits>(offsets, sizeof(T))) {
        std::memcpy(data + offsets[0], values, kLanes * sizeof(T));
      } else {
        for (int lane : Each(lanes)) std::memcpy(data + offsets[lane], values + lane, sizeof(T));
      }
    }
  });
}

// Calls `visit` with a value of the C++ type that extends as `type` does in a register.
template <class Visit>
auto WithElement(const Type& type, Visit visit) {
  switch (type.bits) {
    case 8:
      return type.is_signed() ? visit(int8_t()) : visit(uint8_t());
    case 16:
      return type.is_signed() ? visit(int16_t()) : visit(uint16_t());
    case 32:
      return visit(uint32_t());
    default:
      return visit(uint64_t());
  }
}

template <class T>
void BroadcastParameter(Warp& w, Mask lanes, Value to, uint64_t variable, uint64_t offset) {
  Lane<T> value = Peek<T>(w.block.memory->regions[kFirstVariable + variable].data + offset);
  w.Fill(to, value, lanes);
}

// A named place whose bounds are known needs no check when it runs.
bool BindNamed(Binder& b, const Operand& address, const Type& type, const Transfer& t) {
  uint32_t bytes = t.access.bytes;
  if (t.order.strong || address.items.size() != 1) return false;
  const Operand& name = address.items[0];
  if (name.offset % bytes) return false;
  std::optional<Local> local = b.NamedLocal(address, bytes);
  bool parameter = name.kind == Operand::kVariable && t.access.kind == Access::kRead &&
                   b.program.variables[name.value].space == Space::kParam &&
                   name.offset < 1 << 20 &&
                   int64_t(name.offset + bytes) <= b.program.variables[name.value].size;
  if (!local && !parameter) return false;
  for (int k = 0; k < t.count; ++k) {
    b.Emit(WithElement(type, [&]<class T>(T) -> Action {
      Value value = t.registers[k];
      if (parameter) {
        return
            [value, variable = name.value, offset = name.offset + k * sizeof(T)](
                Warp& w, Mask lanes) { BroadcastParameter<T>(w, lanes, value, variable, offset); };
      }
      Passed place{false, {}, {uint32_t(local->offset + k * sizeof(T)), sizeof(T)}};
      return [value, place, reads = t.access.kind == Access::kRead](Warp& w, Mask lanes) {
        Lane<T>* values = w.Get<Lane<T>>(value);
        for (int lane : Each(lanes)) {
          char* data = w.Bytes(w.frame(), place, lane);
          if (reads) {
            values[lane] = Peek<T>(data);
          } else {
            std::memcpy(data, values + lane, sizeof(T));
          }
        }
      };
    }));
  }
  return true;
}

template <class Bits>
Mover FindMover(const Type& type, bool loads) {
  return WithElement(type, [&]<class T>(T) -> Mover {
    return loads ? Fast<&Load<Bits, T>>() : Fast<&Store<Bits, std::make_unsigned_t<T>>>();
  });
}

void BindTransfer(Binder& b) {
  bool loads = b.opcode() != "st";
  Transfer t{};
  t.order = TakeOrder(b);
  Space space = b.TakeSpace();
  if (loads) b.Take("nc");
  b.TakeCacheHints();
  if (loads) b.Take("cv");
  t.count = b.TakeVector();
  Type type = b.TakeType({"b8", "b16", "b32", "b64", "u8", "u16", "u32", "u64", "s8", "s16", "s32",
                          "s64", "f32", "f64"});
  uint32_t element = type.bits / 8, bytes = element * t.count;
  t.access = {{}, loads ? Access::kRead : Access::kWrite, bytes, bytes, element};
  const Operand& address = b[loads];
  std::span<const Operand> items = b.Items(b[!loads], t.count);
  // The compiler may widen a load over elements that nothing uses, and that need not exist.
  while (loads && t.count > 1 && b.IsUnused(items[t.count - 1]))
    t.access.bytes = element * --t.count;
  for (int k = 0; k < t.count; ++k) {
    t.registers[k] = loads ? b.Output(items[k], type) : b.Read(items[k], type);
  }
  if (space == Space::kParam && BindNamed(b, address, type, t)) return;
  t.access.address = b.ReadAddress(address, space);
  Declare(b, t.access, t.order.strong);
  Mover move = t.access.address.base.wide ? FindMover<uint64_t>(type, loads)
                                          : FindMover<uint32_t>(type, loads);
  b.Emit([t, move](Warp& w, Mask lanes) { move(t, w, lanes); });
}

void BindPrefetch(Binder& b) {
  b.TakeSpace();
  b.NeedOne({"L1", "L2", "L2::evict_last", "L2::evict_normal"});
  b[0];
}

void BindCreatePolicy(Binder& b) {
  b.TakeOne({"fractional", "range", "cvt"});
  b.TakeOne({"global", "L2"});
  b.TakeCacheHints();
  for (size_t i = 0; i < b.size(); ++i) b[i];
  b.Write(b.TakeType({"b64"}), b.Constant(0, true));
}

}  // namespace

Rules LoadStoreRules() {
  return {{"ld", BindTransfer},        {"ldu", BindTransfer},
          {"st", BindTransfer},        {"prefetch", BindPrefetch},
          {"prefetchu", BindPrefetch}, {"createpolicy", BindCreatePolicy}};
}

}  // namespace jaxkern::cpu
