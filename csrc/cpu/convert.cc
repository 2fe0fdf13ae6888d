// cvt, between all integer and float types.
#include "cpu/float.h"

namespace jaxkern::cpu {
namespace {

// The integer in the low bits of `value`, extended to the whole lane.
Value Extend(Binder& b, const Type& type, Value value) {
  if (type.bits >= 32) return value;
  bool is_signed = type.is_signed();
  return b.Apply(type.bits == 8 ? is_signed ? Simd([](int8_t x) { return x; })
                                            : Simd([](uint8_t x) { return x; })
                 : is_signed    ? Simd([](int16_t x) { return x; })
                                : Simd([](uint16_t x) { return x; }),
                 {value});
}

Value ExtendTo64(Binder& b, const Type& type, Value value) {
  if (type.wide()) return value;
  return b.Apply(type.is_signed() ? Simd([](int32_t x) { return int64_t{x}; })
                                  : Simd([](uint32_t x) { return uint64_t{x}; }),
                 {value});
}

Value Truncate(Binder& b, const Type& type, Value value) {
  if (value.wide && !type.wide())
    value = b.Apply(Simd([](uint64_t x) { return uint32_t(x); }), {value});
  return Extend(b, type, value);
}

uint64_t Highest(const Type& type) { return ~uint64_t{0} >> (64 - type.bits + type.is_signed()); }
int64_t Lowest(const Type& type) { return type.is_signed() ? ~Highest(type) : 0; }

Value IntegerToInteger(Binder& b, const Type& to, const Type& from, Value x) {
  if (b.Take("sat")) {
    Operation clamp =
        from.is_signed()
            ? Scalar([](int64_t v, int64_t low, uint64_t high) {
                return v < 0 ? uint64_t(std::max(v, low)) : std::min(uint64_t(v), high);
              })
            : Scalar([](uint64_t v, int64_t, uint64_t high) { return std::min(v, high); });
    x = b.Apply(clamp, {ExtendTo64(b, from, x), b.Constant(Lowest(to), true),
                        b.Constant(Highest(to), true)});
    return Truncate(b, to, x);
  }
  return to.wide() ? ExtendTo64(b, from, x) : Truncate(b, to, x);
}

// A float or a double, rounded to an integer in the current mode.
Value RoundToIntegral(Binder& b, Value x, Rounding rounding) {
  return b.Apply(x.wide ? Simd([](double v) { return v != v ? v + v : std::nearbyint(v); })
                        : Simd([](float v) { return Canonical(std::nearbyint(v)); }),
                 {x}, rounding);
}

std::optional<Rounding> TakeIntegerRounding(Binder& b) {
  int mode = b.TakeOne({"rni", "rzi", "rmi", "rpi"});
  return mode < 0 ? std::nullopt : std::optional(Rounding(mode));
}

Value ToDouble(Binder& b, Value x) {
  return x.wide ? x : b.Apply(Simd([](float v) { return double{v}; }), {x});
}

Value FloatToInteger(Binder& b, const Type& to, Value x) {
  b.Take("sat");  // It always saturates.
  std::optional<Rounding> rounding = TakeIntegerRounding(b);
  b.Require(rounding.has_value());
  x = RoundToIntegral(b, x, *rounding);
  if (to == "s32" && !x.wide) {
    return b.Apply(Simd([](float v) {
                     int32_t inside = std::fabs(v) < 0x1p31f ? v : 0;
                     return v >= 0x1p31f ? INT32_MAX : v <= -0x1p31f ? INT32_MIN : inside;
                   }),
                   {x});
  }
  uint64_t for_nan = x.wide || to.wide() ? uint64_t{1} << (to.bits - 1) : 0;
  Operation clamp = Scalar([](double v, int64_t low, uint64_t high, uint64_t nan) -> uint64_t {
    if (v != v) return nan;
    if (v < 0) return v <= double(low) ? low : int64_t(v);
    return v >= double(high) ? high : uint64_t(v);
  });
  return Truncate(b, to,
                  b.Apply(clamp, {ToDouble(b, x), b.Constant(Lowest(to), true),
                                  b.Constant(Highest(to), true), b.Constant(for_nan, true)}));
}

// Folds the bits that a double cannot hold into one, so that rounding it again does no harm.
double StickyDouble(uint64_t magnitude) {
  return double(magnitude >> 53 ? (magnitude | ((magnitude & 0x7ff) + 0x7ff)) >> 11 << 11
                                : magnitude);
}

// The integer as a float or a double that rounds to `to` as the integer does.
Value IntegerToFloat(Binder& b, const Type& to, const Type& from, Value x, Rounding rounding) {
  if (to == "f32" && !from.wide() && from != "u32") {
    return b.Apply(Simd([](int32_t v) { return float(v); }), {x}, rounding);
  }
  x = ExtendTo64(b, from, x);
  if (to == "f64") {
    return b.Apply(from.is_signed() ? Scalar([](int64_t v) { return double(v); })
                                    : Scalar([](uint64_t v) { return v ? double(v) : 0.0; }),
                   {x}, rounding);
  }
  return b.Apply(from.is_signed() ? Scalar([](int64_t v) {
                   return v < 0 ? -StickyDouble(-uint64_t(v)) : StickyDouble(v);
                 })
                                  : Scalar([](uint64_t v) { return StickyDouble(v); }),
                 {x});
}

template <const Format& kFormat>
Operation Rounder() {
  return Scalar([](double v, uint32_t rounding, bool finite) {
    return RoundTo(v, kFormat, Rounding(rounding), finite);
  });
}

struct Narrowing {
  Rounding rounding;
  bool saturate, relu, finite;
};

// One element of `to`, from a float or a double.
Value ToFloat(Binder& b, const Type& to, Value x, const Narrowing& how) {
  if (how.saturate) x = Saturate(b, x);
  if (how.relu) x = Relu(b, x);
  if (to == "f64") return ToDouble(b, x);
  if (to == "f32") {
    return x.wide ? b.Apply(Simd([](double v) { return float(v); }), {x}, how.rounding) : x;
  }
  if ((IsHalf(to) || IsBfloat(to)) && !x.wide && how.rounding == Rounding::kNearest &&
      !how.finite) {
    return Narrow(b, to, x);
  }
  if (IsHalf(to) && x.wide && !how.finite) {
    return b.Apply(Scalar([](double v, uint32_t rounding) -> uint32_t {
                     uint64_t bits = std::bit_cast<uint64_t>(v);
                     if (v != v) return 0x7e00 | (bits >> 48 & 0x8000) | (bits >> 42 & 0x3ff);
                     return RoundTo(v, kHalf, Rounding(rounding));
                   }),
                   {x, b.Constant(int(how.rounding))});
  }
  Operation round = IsHalf(to)       ? Rounder<kHalf>()
                    : IsBfloat(to)   ? Rounder<kBfloat>()
                    : to == "tf32"   ? Rounder<kTf32>()
                    : to == "e4m3x2" ? Rounder<kE4m3>()
                                     : Rounder<kE5m2>();
  x = b.Apply(round, {ToDouble(b, x), b.Constant(int(how.rounding)), b.Constant(how.finite)});
  return to == "tf32" ? b.Apply(Scalar([](uint32_t v) { return v << 13; }), {x}) : x;
}

// One element of `from`, as a float or a double.
Value FromFloat(Binder& b, const Type& from, Value x, int element) {
  if (from == "f32" || from == "f64") return x;
  if (IsHalf(from) || IsBfloat(from)) return Widen(b, from, x, element);
  b.Require(from.packed());
  Operation widen =
      from == "e5m2x2"
          ? Scalar([](uint32_t v, uint32_t shift) { return FromHalf(v >> shift << 8); })
          : Scalar([](uint32_t v, uint32_t shift) {
              v >>= shift;
              if ((v & 0x7f) == 0x7f) return FromLane<float>(kCanonicalNan);
              return FromHalf((v & 0x80) << 8 | (v & 0x7f) << 7) * 256;
            });
  return b.Apply(widen, {x, b.Constant(8 * element)});
}

// Rounds to nearest, with ties away from zero.
Value ToTf32(Binder& b, Value x) {
  return b.Apply(Simd([](uint32_t v, bool finite) {
                   uint32_t magnitude = v & 0x7fffffff;
                   uint32_t rounded = (magnitude < 0x7f800000 ? v + 0x1000 : v) & 0xffffe000;
                   return finite && (~rounded & 0x7f800000) == 0 ? rounded - 0x2000 : rounded;
                 }),
                 {x, b.Constant(b.Take("satfinite"))});
}

Value FloatToFloat(Binder& b, const Type& to, const Type& from, Value x, bool flush) {
  if (to == "tf32" && from == "f32" && b.Take("rna")) return ToTf32(b, x);
  std::optional<Rounding> integral = TakeIntegerRounding(b);
  Narrowing how{b.TakeRounding().value_or(Rounding::kNearest), b.Take("sat"), b.Take("relu"),
                b.Take("satfinite")};
  b.Require(!how.finite || (to != "f32" && to != "f64"));
  auto element = [&](Value source, int index) {
    if (!from.is_float())
      return ToFloat(b, to, IntegerToFloat(b, to, from, source, how.rounding), how);
    Value value = FromFloat(b, from, source, index);
    if ((IsHalf(from) && to != "f64") || (flush && from == "f32")) {
      value = b.Apply(Simd([](float v) { return Canonical(v); }), {value});
    }
    return ToFloat(b, to, integral ? RoundToIntegral(b, value, *integral) : value, how);
  };
  b.Require(from.is_float() || !integral);
  if (!to.packed()) {
    b.Require(!from.packed());
    return element(x, 0);
  }
  Value high = element(x, 1), low = element(from.packed() ? x : b.Read(2, from), 0);
  if (to.bits == 32) return PackHalves(b, low, high);
  return b.Apply(Scalar([](uint32_t p, uint32_t q) { return p | q << 8; }), {low, high});
}

// cvt.pack.sat.to.s32 packs two saturated integers below what it shifts in from a third operand.
void BindPack(Binder& b) {
  b.NeedOne({"sat"});
  Type to = b.TakeType({"u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2"}),
       from = b.TakeType({"s32"});
  auto clamp = [&](size_t operand) {
    return b.Apply(Scalar([](int32_t v, int32_t low, int32_t high) {
                     return uint32_t(std::clamp(v, low, high) & (high - low));
                   }),
                   {b.Read(operand, from), b.Constant(Lowest(to)), b.Constant(Highest(to))});
  };
  Value rest = to.bits < 16 ? b.Read(3, b.TakeType({"b32"})) : b.Constant(0);
  b.Write(kB32, b.Apply(Scalar([](uint32_t high, uint32_t low, uint32_t above, uint32_t bits) {
                          return (above << bits | high) << bits | low;
                        }),
                        {clamp(1), clamp(2), rest, b.Constant(to.bits)}));
}

void BindConvert(Binder& b) {
  if (b.Take("pack")) return BindPack(b);
  Type to = b.TakeType(), from = b.TakeType();
  b.Require(to.bits >= 8 && from.bits >= 8);
  bool flush = b.Take("ftz");
  Value x = b.Read(1, from);
  // On its way to a half, the GPU does not flush a float.
  if (flush && from == "f32" && !IsHalf(to)) x = FlushSubnormals(b, from, x);
  if (!from.is_float()) x = Extend(b, from, x);
  if (to.is_float()) {
    x = FloatToFloat(b, to, from, x, flush);
  } else if (from.is_float()) {
    b.Require(!from.packed());
    x = FloatToInteger(b, to, FromFloat(b, from, x, 0));
  } else {
    x = IntegerToInteger(b, to, from, x);
  }
  b.Write(to, flush && to == "f32" ? FlushSubnormals(b, to, x) : x);
}

}  // namespace

Rules ConvertRules() { return {{"cvt", BindConvert}}; }

}  // namespace jaxkern::cpu
