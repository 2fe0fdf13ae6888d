// Arithmetic and comparisons of floats, doubles, halves and bfloats.
#include "cpu/float.h"

namespace jaxkern::cpu {
namespace {

// The expression, with T as double or else as float.
#define BOTH(wide, ...)                                 \
  ((wide) ? []<class T>(T) { return __VA_ARGS__; }(0.0) \
          : []<class T>(T) { return __VA_ARGS__; }(0.f))

Type TakeFloat(Binder& b) { return b.TakeType({"f32", "f64", "f16", "f16x2", "bf16", "bf16x2"}); }

std::vector<Value> ReadSources(Binder& b, const Type& type, size_t count, bool flush) {
  std::vector<Value> sources;
  for (size_t i = 1; i <= count; ++i) {
    Value value = b.Read(i, type);
    sources.push_back(flush ? FlushSubnormals(b, type, value) : value);
  }
  return sources;
}

std::vector<Value> Elements(Binder& b, const Type& type, std::vector<Value> sources, int element) {
  if (IsHalf(type) || IsBfloat(type)) {
    for (Value& source : sources) source = Widen(b, type, source, element);
  }
  return sources;
}

// .ftz flushes each result that would be below the normal range if the exponent had no limit.
// That includes a few that round up to the least normal number.
float FlushTiny(float result, float doubled) {
  return std::fabs(doubled) < 0x1p-125f ? std::copysign(0.f, result) : result;
}

float FlushTinyHalf(float x) { return std::fabs(x) < 0x1.ffep-15f ? std::copysign(0.f, x) : x; }

// Binds an instruction that computes each element from `count` sources, with .ftz, .sat and .relu.
template <class Compute>
void Elementwise(Binder& b, const Type& type, size_t count, bool flush, Compute compute) {
  bool saturate = b.Take("sat"), relu = b.Take("relu");
  std::vector<Value> sources = ReadSources(b, type, count, flush);
  auto element = [&](int index) {
    Value value = compute(Elements(b, type, sources, index));
    if (flush && IsHalf(type)) {
      value = b.Apply(Simd([](float x) { return FlushTinyHalf(x); }), {value});
    }
    if (saturate) value = Saturate(b, value);
    if (relu) value = Relu(b, value);
    return IsHalf(type) || IsBfloat(type) ? Narrow(b, type, value) : value;
  };
  Value result = element(0);
  if (type.packed()) result = PackHalves(b, result, element(1));
  b.Write(type, flush ? FlushSubnormals(b, type, result) : result);
}

// `flushing` replaces `plain` for .ftz.f32, where a result can round up out of the subnormals.
void Simple(Binder& b, const Type& type, const Operation& plain,
            std::optional<Operation> flushing = {}) {
  bool flush = b.Take("ftz");
  Operation operation = flush && type == "f32" ? flushing.value_or(plain) : plain;
  Rounding rounding = b.TakeRounding().value_or(Rounding::kNearest);
  b.Require(rounding == Rounding::kNearest || type == "f32" || type == "f64");
  Elementwise(b, type, operation.arity, flush, [&](const std::vector<Value>& x) {
    return x.size() == 1   ? b.Apply(operation, {x[0]}, rounding)
           : x.size() == 2 ? b.Apply(operation, {x[0], x[1]}, rounding)
                           : b.Apply(operation, {x[0], x[1], x[2]}, rounding);
  });
}

#define ARITHMETIC(parameters, expression)                                                     \
  [](Binder& b) {                                                                              \
    Type type = TakeFloat(b);                                                                  \
    Simple(b, type, BOTH(type.wide(), Simd([] parameters { return Canonical(expression); }))); \
  }

// An inexact result is moved to its odd neighbour, so that rounding it again does no harm.
float FmaToOdd(float a, float b, float c) {
  double product = double{a} * b, sum = product + c, part = sum - product;
  float rounded = sum;
  double error = (sum - rounded) + ((product - (sum - part)) + (c - part));
  uint32_t bits = std::bit_cast<uint32_t>(rounded);
  bool inexact = (error < 0) | (error > 0), inwards = (error < 0) != bool(bits >> 31);
  return std::bit_cast<float>(inexact ? (bits - inwards) | 1 : bits);
}

void BindMultiply(Binder& b) {
  Type type = TakeFloat(b);
  Simple(b, type, BOTH(type.wide(), Simd([](T x, T y) { return Canonical(x * y); })),
         Simd([](float x, float y) { return Canonical(FlushTiny(x * y, (x + x) * y)); }));
}

void BindFma(Binder& b) {
  Type type = TakeFloat(b);
  Simple(b, type,
         IsHalf(type) || IsBfloat(type)
             ? Simd([](float x, float y, float z) { return FmaToOdd(x, y, z); })
             : BOTH(type.wide(), Simd([](T x, T y, T z) { return Canonical(std::fma(x, y, z)); })),
         Simd([](float x, float y, float z) {
           return Canonical(FlushTiny(std::fma(x, y, z), std::fma(x + x, y, z + z)));
         }));
}

void BindDivide(Binder& b) {
  Type type = b.TakeType({"f32", "f64"});
  if (type == "f32" && b.Take("approx")) {
    // It multiplies by a reciprocal, which is zero for the largest divisors.
    return Simple(b, type, Simd([](float x, float y) {
                    return Canonical(std::fabs(y) > 0x1p126f ? x * std::copysign(0.f, y) : x / y);
                  }));
  }
  b.Take("full");
  Simple(b, type, BOTH(type.wide(), Simd([](T x, T y) { return Canonical(x / y); })),
         Simd([](float x, float y) { return Canonical(FlushTiny(x / y, (x + x) / y)); }));
}

double UpperWord(double x) {
  x = std::bit_cast<double>(std::bit_cast<uint64_t>(x) >> 32 << 32);
  return x != x ? std::bit_cast<double>(uint64_t{kCanonicalNan} << 32) : x;
}

// rcp, sqrt and rsqrt. Their approximate forms are exact here, but for those on half a double.
void BindRoot(Binder& b) {
  Type type = b.TakeType({"f32", "f64"});
  bool approximate = b.Take("approx"), reciprocal = b.opcode() == "rcp";
  if (b.opcode() == "sqrt") {
    return Simple(b, type, BOTH(type.wide(), Simd([](T x) { return Canonical(std::sqrt(x)); })));
  }
  if (approximate && type.wide() && b.Take("ftz")) {
    Value x = b.Apply(Simd([](double x) { return UpperWord(x); }), {b.Read(1, type)});
    x = b.Apply(reciprocal ? Simd([](double x) { return UpperWord(1 / x); })
                           : Simd([](double x) { return UpperWord(1 / std::sqrt(x)); }),
                {FlushSubnormals(b, type, x)});
    return b.Write(type, FlushSubnormals(b, type, x));
  }
  if (reciprocal) {
    return Simple(b, type, BOTH(type.wide(), Simd([](T x) { return Canonical(1 / x); })),
                  Simd([](float x) { return Canonical(FlushTiny(1 / x, 2 / x)); }));
  }
  Simple(b, type,
         BOTH(type.wide(), Simd([](T x) { return Canonical(T(1 / std::sqrt(double{x}))); })));
}

// Within one unit in the last place, and exact at integers.
float Exp2(float x) {
  float clamped = x < -160 ? -160 : x > 129 ? 129 : x;
  float shifted = clamped + 0x1.8p23f, f = clamped - (shifted - 0x1.8p23f);
  int32_t n = std::bit_cast<int32_t>(shifted) - 0x4b400000;
  float p = 0x1.ffcbfcp-17f;
  p = std::fma(p, f, 0x1.446c7ep-13f);
  p = std::fma(p, f, 0x1.5d87fep-10f);
  p = std::fma(p, f, 0x1.3b29e4p-7f);
  p = std::fma(p, f, 0x1.c6b08ep-5f);
  p = std::fma(p, f, 0x1.ebfbe0p-3f);
  p = std::fma(p, f, 0x1.62e430p-1f);
  p = std::fma(p, f, 1.f);
  auto power = [](int32_t k) { return std::bit_cast<float>(uint32_t(k + 127) << 23); };
  return Canonical(p * power(n >> 1) * power(n - (n >> 1)));
}

#define APPROXIMATE(make, expression)                                                    \
  [](Binder& b) {                                                                        \
    b.NeedOne({"approx"});                                                               \
    Simple(b, TakeFloat(b), make([](float x) { return Canonical(float(expression)); })); \
  }

// A NaN loses to a number, and -0 is below +0.
template <bool kMax, class T>
T Extreme(T x, T y) {
  using Bits = Lane<T>;
  Bits a = ToLane(x), b = ToLane(y);
  T tie = FromLane<T>(kMax ? a & b : a | b);
  T result = x == y ? tie : ((kMax ? x > y : x < y) | (y != y)) ? x : y;
  return Canonical(((x != x) & (y != y)) ? x + y : result);
}

template <bool kMax>
void BindExtreme(Binder& b) {
  Type type = TakeFloat(b);
  bool keeps_nan = b.Take("NaN"), xor_sign = b.Take("xorsign"), magnitudes = b.Take("abs");
  b.Require(xor_sign == magnitudes);
  Operation operation =
      keeps_nan ? Simd([](float x, float y) {
        return ((x != x) | (y != y)) ? Canonical(x + y) : Extreme<kMax>(x, y);
      })
                : BOTH(type.wide(), Simd([](T x, T y) { return Extreme<kMax>(x, y); }));
  Elementwise(b, type, b.size() == 4 ? 3 : 2, b.Take("ftz"), [&](const std::vector<Value>& x) {
    if (!xor_sign) {
      Value result = b.Apply(operation, {x[0], x[1]});
      return x.size() == 3 ? b.Apply(operation, {result, x[2]}) : result;
    }
    b.Require(x.size() == 2);
    Operation magnitude = Scalar([](float v) { return std::fabs(v); });
    Value result = b.Apply(operation, {b.Apply(magnitude, {x[0]}), b.Apply(magnitude, {x[1]})});
    return b.Apply(Scalar([](float v, uint32_t p, uint32_t q) {
                     return Canonical(std::copysign(v, FromLane<float>(p ^ q)));
                   }),
                   {result, x[0], x[1]});
  });
}

void BindCopySign(Binder& b) {
  Type type = b.TakeType({"f32", "f64"});
  b.Write(type, b.Apply(BOTH(type.wide(), Simd([](T x, T y) { return std::copysign(y, x); })),
                        {b.Read(1, type), b.Read(2, type)}));
}

void BindTest(Binder& b) {
  // For each test, the classes that pass: NaN, infinite, zero, subnormal and normal.
  constexpr uint32_t kPassing[] = {0b11100, 0b00010, 0b11110, 0b00001, 0b10100, 0b01000};
  uint32_t passing =
      kPassing[b.NeedOne({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  Type type = b.TakeType({"f32", "f64"});
  Operation test =
      BOTH(type.wide(), Scalar([](T x, uint32_t classes) {
             int kind = x != x ? 0 : std::isinf(x) ? 1 : x == 0 ? 2 : 3 + std::isnormal(x);
             return bool(classes >> kind & 1);
           }));
  b.Write(kPred, b.Apply(test, {b.Read(1, type), b.Constant(passing)}));
}

}  // namespace

std::vector<Value> CompareFloats(Binder& b) {
  // For each comparison, the outcomes that pass: less, equal, greater and unordered.
  constexpr uint32_t kPassing[] = {2, 5, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8};
  uint32_t passing = kPassing[b.NeedOne({"eq", "ne", "lt", "le", "gt", "ge", "equ", "neu", "ltu",
                                         "leu", "gtu", "geu", "num", "nan"})];
  Type type = TakeFloat(b);
  Operation compare = BOTH(type.wide(), Simd([](T x, T y, uint32_t outcomes) {
                             return (outcomes & (x < y ? 1 : x == y ? 2 : x > y ? 4 : 8)) != 0;
                           }));
  std::vector<Value> sources = ReadSources(b, type, 2, b.Take("ftz")), outcomes;
  for (int element = 0; element <= type.packed(); ++element) {
    std::vector<Value> x = Elements(b, type, sources, element);
    outcomes.push_back(b.Apply(compare, {x[0], x[1], b.Constant(passing)}));
  }
  return outcomes;
}

Value Widen(Binder& b, const Type& type, Value bits, int element) {
  return b.Apply(IsHalf(type)
                     ? Simd([](uint32_t x, uint32_t k) { return FromHalf(k ? x >> 16 : x); })
                     : Simd([](uint32_t x, uint32_t k) { return FromBfloat(k ? x >> 16 : x); }),
                 {bits, b.Constant(element)});
}

Value Narrow(Binder& b, const Type& type, Value value) {
  return b.Apply(IsHalf(type) ? Simd([](float x) { return ToHalf(x); })
                              : Simd([](float x) { return ToBfloat(x); }),
                 {value});
}

Value PackHalves(Binder& b, Value low, Value high) {
  return b.Apply(Simd([](uint32_t x, uint32_t y) { return (x & 0xffff) | y << 16; }), {low, high});
}

Value FlushSubnormals(Binder& b, const Type& type, Value value) {
  if (type == "f32") return b.Apply(Simd([](float x) { return Flush(x); }), {value});
  if (type.wide()) {
    return b.Apply(Simd([](uint64_t x) { return Flush(x, uint64_t{0x7ff} << 52); }), {value});
  }
  return b.Apply(Simd([](uint32_t x, uint32_t exponent) {
                   return Flush(x & 0xffff, exponent) | Flush(x >> 16, exponent) << 16;
                 }),
                 {value, b.Constant(IsHalf(type) ? 0x7c00 : 0x7f80)});
}

Value Saturate(Binder& b, Value value) {
  return b.Apply(BOTH(value.wide, Simd([](T x) { return x > 1   ? T{1}
                                                        : x > 0 ? x
                                                                : T{0}; })),
                 {value});
}

Value Relu(Binder& b, Value value) {
  return b.Apply(Simd([](float x) { return x <= 0 ? 0.f : x; }), {value});
}

Rules FloatRules() {
  return {
      {"add", ARITHMETIC((T x, T y), x + y)},
      {"sub", ARITHMETIC((T x, T y), x - y)},
      {"mul", BindMultiply},
      {"neg", ARITHMETIC((T x), x != x ? x + x : -x)},
      {"abs", ARITHMETIC((T x), x != x ? x + x : std::fabs(x))},
      {"fma", BindFma},
      {"mad", BindFma},
      {"div", BindDivide},
      {"rcp", BindRoot},
      {"sqrt", BindRoot},
      {"rsqrt", BindRoot},
      {"ex2", APPROXIMATE(Simd, Exp2(x))},
      {"lg2", APPROXIMATE(Scalar, std::log2(double{x}))},
      {"sin", APPROXIMATE(Scalar, std::sin(double{x}))},
      {"cos", APPROXIMATE(Scalar, std::cos(double{x}))},
      {"tanh", APPROXIMATE(Scalar, std::tanh(double{x}))},
      {"min", BindExtreme<false>},
      {"max", BindExtreme<true>},
      {"copysign", BindCopySign},
      {"testp", BindTest},
  };
}

}  // namespace jaxkern::cpu
