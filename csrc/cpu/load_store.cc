// ld, st, and the instructions that only advise the caches.
#include <algorithm>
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
Races::Touch TouchOf(const Transfer& t, const Warp& w, const Span& span, const Bits* offsets,
                     uint32_t* narrow, Mask lanes, Pattern pattern) {
  if constexpr (sizeof(Bits) == 8) {
    std::copy_n(offsets, kLanes, narrow);
  } else {
    narrow = const_cast<uint32_t*>(offsets);
  }
  return {lanes,          uint32_t(span.data - w.block.shared.data()),
          t.access.bytes, t.order.strong ? Races::kStrong : Races::kWeak,
          pattern,        narrow};
}

// A strong read may be part of a wait for another thread.
template <class Bits>
[[gnu::noinline]] void NoteStrongRead(const Transfer& t, Warp& w, Span span, const Bits* offsets,
                                      Mask lanes) {
  w.Poll();
  uint64_t start = GenericStart(t, span), first = offsets[First(lanes)], value = 0;
  for (int lane : Each(lanes)) w.block.races.order.Acquire(w.Thread(lane), start + offsets[lane]);
  if (span.space != Space::kGlobal) return;
  std::memcpy(&value, span.data + first, t.access.element_bytes);
  w.block.PollGlobal(start + first, value);
}

template <class Bits, class T>
void Load(const Transfer& t, Warp& w, Mask active) {
  auto load = [&](const Span& span, const Bits* offsets, Mask lanes, Pattern pattern) {
    if (t.order.strong) NoteStrongRead(t, w, span, offsets, lanes);
    if (span.space == Space::kShared) {
      alignas(64) uint32_t narrow[kLanes];
      w.block.races.ReadAll(w, TouchOf(t, w, span, offsets, narrow, lanes, pattern));
    }
    bool whole = lanes == w.frame().lanes;
    for (int k = 0; k < t.count; ++k) {
      alignas(64) Lane<T> scratch[kLanes];
      Lane<T>* out = whole ? w.Get<Lane<T>>(t.registers[k]) : scratch;
      const char* data = span.data + k * sizeof(T);
      if (pattern == Pattern::kSame) {
        std::fill_n(out, kLanes, Peek<T>(data + offsets[0]));
      } else if (pattern == Pattern::kConsecutive && t.count == 1) {
        data += offsets[0];
        JAXKERN_INDEPENDENT
        for (int i = 0; i < kLanes; ++i) out[i] = Peek<T>(data + i * sizeof(T));
      } else {
#pragma GCC unroll 8
        for (int i = 0; i < kLanes; ++i) out[i] = Peek<T>(data + offsets[i]);
      }
      if (!whole) w.Set(t.registers[k], scratch, lanes);
    }
  };
  ForEachSpan<Bits>(w, t.access, active, load);
}

template <class Bits, class T>
void Store(const Transfer& t, Warp& w, Mask active) {
  if (t.order.releases) w.block.races.order.Fence(w, active);
  // The bytes of each lane in turn, as they are in a register that is one full element.
  alignas(64) T packed[kLanes * kMaxElements];
  const char* values = w.Get<char>(t.registers[0]);
  if (t.count > 1 || sizeof(T) < 4) {
    for (int k = 0; k < t.count; ++k) {
      const Lane<T>* lanes = w.Get<Lane<T>>(t.registers[k]);
      for (int i = 0; i < kLanes; ++i) packed[i * t.count + k] = lanes[i];
    }
    values = reinterpret_cast<char*>(packed);
  }
  auto store = [&](const Span& span, const Bits* offsets, Mask lanes, Pattern pattern) {
    if (span.space == Space::kShared) {
      alignas(64) uint32_t narrow[kLanes];
      w.block.races.WriteAll(w, TouchOf(t, w, span, offsets, narrow, lanes, pattern), values);
    }
    for (int lane : Each(t.order.strong ? lanes : 0)) {
      w.block.races.order.Publish(w.Thread(lane), GenericStart(t, span) + offsets[lane]);
    }
    for (int k = 0; k < t.count; ++k) {
      size_t at = k * sizeof(T);
      if (pattern == Pattern::kConsecutive && lanes == kAllLanes) {
        std::memcpy(span.data + offsets[0] + at * kLanes, values + at * kLanes, sizeof(T) * kLanes);
        continue;
      }
      for (int lane : Each(lanes)) {
        std::memcpy(span.data + offsets[lane] + at, values + lane * t.access.bytes + at, sizeof(T));
      }
    }
  };
  ForEachSpan<Bits>(w, t.access, active, store);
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

// A kernel's parameter that is read by name needs no check when it runs, and never changes.
bool BindParameter(Binder& b, const Operand& address, const Type& type,
                   std::span<const Operand> items) {
  if (address.items.size() != 1 || address.items[0].kind != Operand::kVariable) return false;
  uint64_t index = address.items[0].value, offset = address.items[0].offset;
  const Variable& variable = b.program.variables[index];
  uint64_t size = variable.size, bytes = type.bits / 8 * items.size();
  if (variable.space != Space::kParam || offset > size || bytes > size - offset) return false;
  for (const Operand& item : items) {
    b.Write(item, type, WithElement(type, [&]<class T>(T) {
              return b.Invariant(type.wide(), [=](Warp& w, Mask lanes, Value value) {
                const char* data = w.block.memory->regions[kFirstVariable + index].data;
                w.Fill<Lane<T>>(value, Peek<T>(data + offset), lanes);
              });
            }));
    offset += type.bits / 8;
  }
  return true;
}

// Nor does an argument or a result of a call.
void BindPassed(Binder& b, Local local, const Type& type, const Transfer& t) {
  for (int k = 0; k < t.count; ++k) {
    b.Emit(WithElement(type, [&]<class T>(T) -> Action {
      return [value = t.registers[k], offset = local.offset + k * sizeof(T),
              reads = t.access.kind == Access::kRead](Warp& w, Mask lanes) {
        Lane<T>* values = w.Get<Lane<T>>(value);
        size_t stride = w.frame().function->local_bytes;
        for (int lane : Each(lanes)) {
          char* data = w.frame().local.data() + offset + lane * stride;
          if (reads) {
            values[lane] = Peek<T>(data);
          } else {
            std::memcpy(data, values + lane, sizeof(T));
          }
        }
      };
    }));
  }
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
  t.order.strong |= loads && (b.Take("cv") || b.IsPeek());
  t.count = b.TakeVector();
  Type type = b.TakeType({"b8", "b16", "b32", "b64", "u8", "u16", "u32", "u64", "s8", "s16", "s32",
                          "s64", "f32", "f64"});
  uint32_t element = type.bits / 8, bytes = element * t.count;
  t.access = {{}, loads ? Access::kRead : Access::kWrite, bytes, bytes, element};
  const Operand& address = b[loads];
  std::span<const Operand> items = b.Items(b[!loads], t.count);
  if (loads && space == Space::kParam && BindParameter(b, address, type, items)) return;
  // The compiler may widen a load over elements that nothing uses, and that need not exist.
  while (loads && t.count > 1 && b.IsUnused(items[t.count - 1]))
    t.access.bytes = element * --t.count;
  for (int k = 0; k < t.count; ++k) {
    t.registers[k] = loads ? b.Output(items[k], type) : b.Read(items[k], type);
  }
  std::optional<Local> passed = b.NamedLocal(address, t.access.bytes);
  if (passed && space == Space::kParam) return BindPassed(b, *passed, type, t);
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

// applypriority and discard, which leaves the bytes undefined.
void BindCacheLine(Binder& b) {
  BindPrefetch(b);
  b[1];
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
  return {{"ld", BindTransfer},
          {"ldu", BindTransfer},
          {"st", BindTransfer},
          {"prefetch", BindPrefetch},
          {"prefetchu", BindPrefetch},
          {"createpolicy", BindCreatePolicy},
          {"applypriority", BindCacheLine},
          {"discard", BindCacheLine}};
}

}  // namespace jaxkern::cpu
