// Moves, comparisons and selections, special registers, and addresses between spaces.
#include "cpu/block.h"
#include "cpu/float.h"
#include "cpu/integer.h"
#include "fail.h"

namespace jaxkern::cpu {
namespace {

Type TakeScalar(Binder& b) {
  return b.TakeType(
      {"pred", "b16", "b32", "b64", "u16", "u32", "u64", "s16", "s32", "s64", "f32", "f64"});
}

// The type of each item when a value of `type` is packed from, or unpacked to, a vector.
Type PartOf(Binder& b, const Type& type, const Operand& vector) {
  size_t count = vector.items.size();
  b.Require(count == 1 || count == 2 || count == 4);
  return {"", Type::kBits, int(type.bits / count)};
}

void BindMove(Binder& b) {
  int count = b.TakeVector();
  Type type = TakeScalar(b);
  if (count > 1) {
    std::vector<Value> values;
    for (const Operand& item : b.Items(b[1], count)) {
      values.push_back(b.Apply(LANE(type, Simd([](T x) { return x; })), {b.Read(item, type)}));
    }
    for (int i = count; i-- > 0;) b.Write(b.Items(b[0], count)[i], type, values[i]);
  } else if (b[0].items.size() > 1) {
    Type part = PartOf(b, type, b[0]);
    Value whole = b.Read(1, type);
    Operation shift = LANE(type, Simd([](T x, T n) { return uint32_t(x >> n); }));
    for (size_t i = b[0].items.size(); i-- > 0;) {
      b.Write(b[0].items[i], part, b.Apply(shift, {whole, b.Constant(i * part.bits, type.wide())}));
    }
  } else if (b[1].items.size() > 1) {
    Type part = PartOf(b, type, b[1]);
    Value whole = b.Constant(0, type.wide());
    Operation append = LANE(type, Simd([](T above, uint32_t x, T n) {
                              return T(above << n | (x & uint32_t(~0u >> uint32_t(32 - n))));
                            }));
    for (size_t i = b[1].items.size(); i-- > 0;) {
      whole =
          b.Apply(append, {whole, b.Read(b[1].items[i], part), b.Constant(part.bits, type.wide())});
    }
    b.Write(type, whole);
  } else {
    b.Write(type, b.Read(1, type));
  }
}

Value Select(Binder& b, Value condition, Value if_true, Value if_false) {
  Type type = if_true.wide ? kB64 : kB32;
  return b.Apply(LANE(type, Simd([](T x, T y, bool p) { return p ? x : y; })),
                 {if_true, if_false, condition});
}

void BindSelect(Binder& b) {
  Type type = TakeScalar(b);
  b.Write(type, Select(b, b.Read(3, kPred), b.Read(1, type), b.Read(2, type)));
}

void BindSelectBySign(Binder& b) {
  Type type = TakeScalar(b), by = b.TakeType({"s32", "f32"});
  Value x = b.Read(3, by);
  if (by.is_float() && b.Take("ftz")) x = FlushSubnormals(b, by, x);
  Value condition = b.Apply(by.is_float() ? Scalar([](float v) { return v >= 0; })
                                          : Scalar([](int32_t v) { return v >= 0; }),
                            {x});
  b.Write(type, Select(b, condition, b.Read(1, type), b.Read(2, type)));
}

Value CompareIntegers(Binder& b) {
  int relation = b.NeedOne({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs"});
  Type type = TakeInteger(b);
  if (relation >= 6) type.kind = Type::kUnsigned, relation -= 4;
  Value x = b.Read(1, type), y = b.Read(2, type);
  if (relation >= 4) std::swap(x, y), relation -= 2;
  return b.Apply(relation == 0   ? INTEGER(type, Simd([](T p, T q) { return p == q; }))
                 : relation == 1 ? INTEGER(type, Simd([](T p, T q) { return p != q; }))
                 : relation == 2 ? INTEGER(type, Simd([](T p, T q) { return p < q; }))
                                 : INTEGER(type, Simd([](T p, T q) { return p <= q; })),
                 {x, y});
}

// setp and set.
void BindCompare(Binder& b) {
  std::optional<Type> result;
  if (b.opcode() == "set") result = b.TakeType();
  std::optional<Type> source = b.PeekType();
  std::vector<Value> outcomes =
      source && source->is_float() ? CompareFloats(b) : std::vector{CompareIntegers(b)};
  const Operand& target = b[0];
  bool pair = target.kind == Operand::kPair && target.items.size() == 2;
  if (pair && outcomes.size() == 1) outcomes.push_back(Not(b, outcomes[0]));
  if (int logic = b.TakeOne({"and", "or", "xor"}); logic >= 0) {
    Operation combine = Simd([](uint32_t p, uint32_t q, uint32_t how) {
      return how == 0 ? p & q : how == 1 ? p | q : p ^ q;
    });
    Value other = b.Read(3, kPred);
    for (Value& outcome : outcomes) outcome = b.Apply(combine, {outcome, other, b.Constant(logic)});
  }
  if (!result) {
    if (pair) b.Write(target.items[1], kPred, outcomes[1]);
    return b.Write(pair ? target.items[0] : target, kPred, outcomes[0]);
  }
  uint32_t truth = IsHalf(*result)     ? 0x3c00
                   : IsBfloat(*result) ? 0x3f80
                   : *result == "f32"  ? 0x3f800000
                                       : ~0u;
  b.Require(!result->wide());
  for (Value& outcome : outcomes) outcome = Select(b, outcome, b.Constant(truth), b.Constant(0));
  b.Write(*result, outcomes.size() == 2 ? PackHalves(b, outcomes[0], outcomes[1]) : outcomes[0]);
}

// Only shared memory has addresses that differ from the generic ones.
void BindConvertAddress(Binder& b) {
  bool from_generic = b.Take("to");
  Space space = b.TakeSpace();
  Type type = b.TakeType({"u64"});
  Value address = b.Read(1, type);
  if (space == Space::kShared) {
    address = b.Apply(Simd([](uint64_t x, uint64_t window) { return window + uint32_t(x); }),
                      {address, b.Constant(from_generic ? 0 : kSharedWindow, true)});
  }
  b.Write(type, address);
}

void BindIsSpace(Binder& b) {
  Space space = b.TakeSpace();
  Value address = b.Read(1, kB64), result = b.Output(b[0], kPred);
  b.Emit([=](Warp& w, Mask lanes) {
    const std::vector<Region>& regions = w.block.memory->regions;
    for (int lane : Each(lanes)) {
      uint64_t number = Regions::Number(w.Get<uint64_t>(address)[lane]);
      Space own = number == kSharedRegion   ? Space::kShared
                  : number >= kFirstFrame   ? Space::kLocal
                  : number < regions.size() ? regions[number].space
                                            : Space::kGlobal;
      // The window of global memory holds those of constants and parameters, and null.
      bool global = own != Space::kShared && own != Space::kLocal;
      w.Get(result)[lane] = ToLane(space == Space::kGlobal ? global : own == space);
    }
  });
}

// A special register that is the same for all lanes.
template <class Get>
Value Uniform(Binder& b, Get get) {
  using T = decltype(get(std::declval<Warp&>()));
  Value value = b.Temporary(sizeof(T) == 8);
  b.Emit([=](Warp& w, Mask lanes) { w.Fill<Lane<T>>(value, get(w), lanes); });
  return value;
}

// One that is the same in every block.
template <class Get>
Value Fixed(Binder& b, Get get) {
  return b.Invariant(false, [=](Warp& w, Mask lanes, Value value) {
    for (int lane : Each(lanes)) w.Get(value)[lane] = get(w, lane);
  });
}

std::optional<Value> ReadIndex(Binder& b, std::string_view name, int axis) {
  if (name == "%tid") {
    return Fixed(b, [=](Warp& w, int lane) { return w.block.ThreadIndex(w.Thread(lane))[axis]; });
  }
  if (name == "%ntid") return Fixed(b, [=](Warp& w, int) { return w.block.launch.block[axis]; });
  if (name == "%ctaid") return Uniform(b, [=](Warp& w) { return w.block.index[axis]; });
  if (name == "%nctaid") return Fixed(b, [=](Warp& w, int) { return w.block.launch.grid[axis]; });
  return std::nullopt;
}

std::optional<Value> ReadLaneConstant(Binder& b, std::string_view name) {
  static const std::map<std::string_view, uint32_t (*)(uint32_t)> kConstants = {
      {"%laneid", [](uint32_t lane) { return lane; }},
      {"%lanemask_eq", [](uint32_t lane) { return 1u << lane; }},
      {"%lanemask_lt", [](uint32_t lane) { return ~(~0u << lane); }},
      {"%lanemask_le", [](uint32_t lane) { return ~(~1u << lane); }},
      {"%lanemask_ge", [](uint32_t lane) { return ~0u << lane; }},
      {"%lanemask_gt", [](uint32_t lane) { return ~1u << lane; }}};
  if (!kConstants.contains(name)) return std::nullopt;
  return Fixed(b, [get = kConstants.at(name)](Warp&, int lane) { return get(lane); });
}

}  // namespace

Value ReadSpecial(Binder& b, std::string_view name) {
  size_t dot = name.find('.');
  if (dot != name.npos && dot + 2 == name.size() && name.back() >= 'x' && name.back() <= 'z') {
    if (auto index = ReadIndex(b, name.substr(0, dot), name.back() - 'x')) return *index;
  }
  if (auto constant = ReadLaneConstant(b, name)) return *constant;
  if (name == "%warpid") return Uniform(b, [](Warp& w) { return w.index; });
  if (name == "%nwarpid") return b.Constant(64);
  if (name == "%smid" || name == "%gridid") return b.Constant(0);
  if (name == "%nsmid") return b.Constant(1);
  if (name == "%dynamic_smem_size") {
    return Uniform(b, [](Warp& w) { return w.block.launch.dynamic_shared; });
  }
  if (name == "%total_smem_size") {
    return Uniform(b, [](Warp& w) { return uint32_t(w.block.shared.size()); });
  }
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer" ||
      name == "%globaltimer_lo") {
    // Time passes only when it is read, so that results repeat and waits end.
    return Uniform(b, [](Warp& w) { return w.Poll(), w.block.clock += 1000; });
  }
  if (name.starts_with("%envreg"))
    b.Refuse("is part of a grid-wide synchronisation, which needs a GPU");
  if (name.find("cluster") != name.npos)
    b.Refuse(Concat("reads ", name, ", and clusters need a GPU"));
  b.Refuse(Concat("reads ", name, ", which is not implemented"));
}

Rules MoveRules() {
  return {{"mov", BindMove},        {"selp", BindSelect}, {"slct", BindSelectBySign},
          {"setp", BindCompare},    {"set", BindCompare}, {"cvta", BindConvertAddress},
          {"isspacep", BindIsSpace}};
}

}  // namespace jaxkern::cpu
