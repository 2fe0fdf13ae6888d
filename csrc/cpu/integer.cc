// Integer arithmetic, with its carries.
#include "cpu/integer.h"

#include <algorithm>
#include <limits>

namespace jaxkern::cpu {
namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <class T>
using Twice = std::conditional_t<
    sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, Int128, Uint128>,
    std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>,
                       std::conditional_t<std::is_signed_v<T>, int32_t, uint32_t>>>;

int32_t Clamp(int64_t x) { return std::clamp<int64_t>(x, INT32_MIN, INT32_MAX); }

Value Add(Binder& b, const Type& type, Value x, Value y) {
  return b.Apply(LANE(type, Simd([](T p, T q) { return p + q; })), {x, y});
}

// Writes x + y or x - y, and handles the carry of the instruction's `c` and `.cc` forms.
void WriteSum(Binder& b, const Type& type, Value x, Value y, bool subtracts) {
  bool carry_in = b.opcode().ends_with('c'), carry_out = b.Take("cc");
  if (!carry_in && !carry_out) {
    if (type == "s32" && b.Take("sat")) {
      return b.Write(type, b.Apply(Scalar([](int32_t p, int32_t q, bool minus) {
                                     return Clamp(minus ? int64_t{p} - q : int64_t{p} + q);
                                   }),
                                   {x, y, b.Constant(subtracts)}));
    }
    return b.Write(type, subtracts
                             ? b.Apply(LANE(type, Simd([](T p, T q) { return p - q; })), {x, y})
                             : Add(b, type, x, y));
  }
  // As in the hardware, x - y is x + ~y + 1, so a set flag means that nothing was borrowed.
  b.Require(type.bits >= 32);
  if (subtracts) y = b.Apply(LANE(type, Simd([](T q) { return ~q; })), {y});
  Value carry = carry_in ? b.Carry() : b.Constant(subtracts);
  Value sum = b.Apply(LANE(type, Simd([](T p, T q, uint32_t c) { return T(p + q + (c & 1)); })),
                      {x, y, carry});
  if (carry_out) {
    b.Assign(b.Carry(),
             b.Apply(LANE(type, Simd([](T p, T q, T s) {
                            return uint32_t(((p & q) | ((p | q) & ~s)) >> (8 * sizeof(T) - 1));
                          })),
                     {x, y, sum}));
  }
  b.Write(type, sum);
}

void BindAdd(Binder& b) {
  Type type = TakeInteger(b);
  WriteSum(b, type, b.Read(1, type), b.Read(2, type), b.opcode().starts_with("sub"));
}

// mul, mad and madc.
void BindMultiply(Binder& b) {
  int part = b.NeedOne({"lo", "hi", "wide"});
  Type type = TakeInteger(b), result = type;
  b.Require(part < 2 || !type.wide());
  if (part == 2) result.bits *= 2;
  Operation multiply =
      part == 0 ? LANE(type, Simd([](T x, T y) { return x * y; }))
      : part == 1
          ? INTEGER(type, Simd([](T x, T y) { return T(Twice<T>(x) * y >> 8 * sizeof(T)); }))
          : INTEGER(type, Simd([](T x, T y) {
                      return std::conditional_t<sizeof(T) == 8, T, Twice<T>>(x) * y;
                    }));
  Value product = b.Apply(multiply, {b.Read(1, type), b.Read(2, type)});
  if (b.opcode() == "mul") return b.Write(result, product);
  WriteSum(b, result, product, b.Read(3, result), false);
}

void BindMultiply24(Binder& b) {
  uint32_t shift = 16 * b.NeedOne({"lo", "hi"});
  Type type = b.TakeType({"u32", "s32"});
  Operation multiply = Scalar([](uint32_t x, uint32_t y, uint32_t down, bool is_signed) {
    auto low = [&](uint32_t v) -> int64_t {
      return is_signed ? int32_t(v << 8) >> 8 : int32_t(v & 0xffffff);
    };
    return uint32_t(low(x) * low(y) >> down);
  });
  Value product = b.Apply(multiply, {b.Read(1, type), b.Read(2, type), b.Constant(shift),
                                     b.Constant(type.is_signed())});
  if (b.opcode() == "mul24") return b.Write(type, product);
  WriteSum(b, type, product, b.Read(3, type), false);
}

// PTX leaves division by zero unspecified. It gives all ones here.
template <class T>
T Divide(T x, T y) {
  if (y == 0) return T(-1);
  return std::is_signed_v<T> && y == T(-1) ? T(0 - Lane<T>(x)) : T(x / y);
}

template <class T>
T Remainder(T x, T y) {
  if (y == 0) return T(-1);
  return std::is_signed_v<T> && y == T(-1) ? T{0} : T(x % y);
}

#define BINARY(make, expression)                                                       \
  [](Binder& b) {                                                                      \
    Type type = TakeInteger(b);                                                        \
    Operation operation = INTEGER(type, make([](T x, T y) { return T(expression); })); \
    b.Write(type, b.Apply(operation, {b.Read(1, type), b.Read(2, type)}));             \
  }

void BindNegate(Binder& b) {
  Type type = b.TakeType({"s16", "s32", "s64"});
  Operation operation =
      b.opcode() == "neg" ? LANE(type, Simd([](T x) { return -x; }))
                          : INTEGER(type, Simd([](T x) { return x > 0 ? x : T(0 - Lane<T>(x)); }));
  b.Write(type, b.Apply(operation, {b.Read(1, type)}));
}

void BindAbsoluteDifference(Binder& b) {
  Type type = TakeInteger(b);
  Value difference = b.Apply(INTEGER(type, Scalar([](T x, T y) {
                                       return T(Lane<T>(std::max(x, y)) - Lane<T>(std::min(x, y)));
                                     })),
                             {b.Read(1, type), b.Read(2, type)});
  b.Write(type, Add(b, type, difference, b.Read(3, type)));
}

int32_t Field(uint32_t x, int index, int bits, bool is_signed) {
  uint32_t top = x << (32 - bits - index * bits);
  return is_signed ? int32_t(top) >> (32 - bits) : int32_t(top >> (32 - bits));
}

// dp4a and dp2a.
void BindDot(Binder& b) {
  uint32_t count = b.opcode() == "dp4a" ? 4 : 2,
           first = count == 2 ? 2 * b.NeedOne({"lo", "hi"}) : 0;
  Type left = b.TakeType({"u32", "s32"}), right = b.TakeType({"u32", "s32"});
  uint32_t form = left.is_signed() | right.is_signed() << 1 | first << 2 | count << 4;
  Operation dot = Scalar([](uint32_t x, uint32_t y, uint32_t sum, uint32_t how) {
    for (int n = how >> 4, i = 0; i < n; ++i) {
      sum += Field(x, i, 32 / n, how & 1) * Field(y, i + (how >> 2 & 3), 8, how & 2);
    }
    return sum;
  });
  b.Write(left,
          b.Apply(dot, {b.Read(1, left), b.Read(2, right), b.Read(3, left), b.Constant(form)}));
}

}  // namespace

Rules IntegerRules() {
  return {
      {"add", BindAdd},
      {"addc", BindAdd},
      {"sub", BindAdd},
      {"subc", BindAdd},
      {"mul", BindMultiply},
      {"mad", BindMultiply},
      {"madc", BindMultiply},
      {"mul24", BindMultiply24},
      {"mad24", BindMultiply24},
      {"div", BINARY(Scalar, Divide(x, y))},
      {"rem", BINARY(Scalar, Remainder(x, y))},
      {"min", BINARY(Simd, x < y ? x : y)},
      {"max", BINARY(Simd, x > y ? x : y)},
      {"neg", BindNegate},
      {"abs", BindNegate},
      {"sad", BindAbsoluteDifference},
      {"dp4a", BindDot},
      {"dp2a", BindDot},
  };
}

}  // namespace jaxkern::cpu
