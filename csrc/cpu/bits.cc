// Logic, shifts and the instructions on bit fields.
#include <algorithm>

#include "cpu/integer.h"

namespace jaxkern::cpu {
namespace {

Type TakeLogical(Binder& b) { return b.Take("pred") ? kPred : TakeInteger(b); }

#define LOGIC(expression)                                                        \
  [](Binder& b) {                                                                \
    Type type = TakeLogical(b);                                                  \
    Operation operation = LANE(type, Simd([](T x, T y) { return expression; })); \
    b.Write(type, b.Apply(operation, {b.Read(1, type), b.Read(2, type)}));       \
  }

void BindNot(Binder& b) {
  Type type = TakeLogical(b);
  Operation operation = b.opcode() == "not" ? LANE(type, Simd([](T x) { return ~x; }))
                                            : INTEGER(type, Scalar([](T x) { return T(!x); }));
  b.Write(type, b.Apply(operation, {b.Read(1, type)}));
}

void BindLookUp(Binder& b) {
  Type type = b.TakeType({"b32"});
  Operation look_up = Simd([](uint32_t x, uint32_t y, uint32_t z, uint32_t table) {
    auto pick = [](uint32_t by, uint32_t one, uint32_t zero) { return (by & one) | (~by & zero); };
    auto pair = [&](int i) { return pick(z, -(table >> (i + 1) & 1), -(table >> i & 1)); };
    return pick(x, pick(y, pair(6), pair(4)), pick(y, pair(2), pair(0)));
  });
  b.Write(type,
          b.Apply(look_up, {b.Read(1, type), b.Read(2, type), b.Read(3, type), b.Read(4, type)}));
}

template <class T>
T ShiftRight(T x, uint32_t n) {
  constexpr uint32_t kLast = 8 * sizeof(Lane<T>) - 1;
  if constexpr (std::is_signed_v<T>) {
    return x >> (n < kLast ? n : kLast);
  } else {
    return (x >> (n & kLast)) & -Lane<T>(n <= kLast);
  }
}

void BindShift(Binder& b) {
  Type type = TakeInteger(b);
  Operation shift = b.opcode() == "shr"
                        ? INTEGER(type, Simd([](T x, uint32_t n) { return ShiftRight(x, n); }))
                        : LANE(type, Simd([](T x, uint32_t n) {
                                 return (x << T(n % (8 * sizeof(T)))) & -T(n < 8 * sizeof(T));
                               }));
  b.Write(type, b.Apply(shift, {b.Read(1, type), b.Read(2, kB32)}));
}

void BindFunnel(Binder& b) {
  uint32_t form = b.NeedOne({"l", "r"}) | b.NeedOne({"wrap", "clamp"}) << 1;
  Type type = b.TakeType({"b32"});
  Operation shift = Simd([](uint32_t low, uint32_t high, uint32_t n, uint32_t how) {
    n = how & 2 ? n < 32 ? n : 32 : n & 31;
    return uint32_t((uint64_t{high} << 32 | low) >> uint64_t{how & 1 ? n : 32 - n});
  });
  b.Write(type,
          b.Apply(shift, {b.Read(1, type), b.Read(2, type), b.Read(3, type), b.Constant(form)}));
}

Type TakeWord(Binder& b) { return b.TakeType({"b32", "b64", "u32", "u64", "s32", "s64"}); }

void BindCount(Binder& b) {
  Type type = TakeWord(b);
  Operation count = b.opcode() == "popc"
                        ? LANE(type, Simd([](T x) { return std::popcount(x); }))
                        : LANE(type, Scalar([](T x) { return std::countl_zero(x); }));
  b.Write(kB32, b.Apply(count, {b.Read(1, type)}));
}

void BindFind(Binder& b) {
  bool amount = b.Take("shiftamt");
  Type type = TakeWord(b);
  Operation find =
      LANE(type, Scalar([](T x, bool is_signed, bool shift) -> int32_t {
             constexpr int kLast = 8 * sizeof(T) - 1;
             if (is_signed && x >> kLast) x = ~x;
             return !x ? -1 : shift ? std::countl_zero(x) : kLast - std::countl_zero(x);
           }));
  b.Write(kB32, b.Apply(find, {b.Read(1, type), b.Constant(type.is_signed()), b.Constant(amount)}));
}

void BindFindNth(Binder& b) {
  Type type = b.TakeType({"b32"});
  Operation find = Scalar([](uint32_t mask, uint32_t base, int32_t n) {
    if (n == 0) return base < 32 && mask >> base & 1 ? base : ~0u;
    for (int step = n > 0 ? 1 : -1; base < 32; base += step) {
      if (mask >> base & 1 && (n -= step) == 0) return base;
    }
    return ~0u;
  });
  b.Write(type, b.Apply(find, {b.Read(1, type), b.Read(2, type), b.Read(3, type)}));
}

void BindReverse(Binder& b) {
  Type type = TakeWord(b);
  Operation reverse = LANE(type, Scalar([](T x) {
                             T mask = ~T{0};
                             for (int n = 4 * sizeof(T); n; n /= 2) {
                               mask ^= mask << n;
                               x = (x >> n & mask) | (x << n & ~mask);
                             }
                             return x;
                           }));
  b.Write(type, b.Apply(reverse, {b.Read(1, type)}));
}

template <class T>
T LowBits(uint32_t count) {
  return count < 8 * sizeof(T) ? (T{1} << count) - 1 : ~T{0};
}

template <class T>
T Extract(T x, uint32_t at, uint32_t length, bool is_signed) {
  constexpr uint32_t kBits = 8 * sizeof(T);
  at &= 0xff, length &= 0xff;
  T kept = LowBits<T>(at < kBits ? std::min(length, kBits - at) : 0);
  bool sign = is_signed && length && x >> std::min(at + length - 1, kBits - 1) & 1;
  return (ShiftRight(x, at) & kept) | (sign ? ~kept : 0);
}

void BindExtract(Binder& b) {
  Type type = TakeWord(b);
  Operation extract = LANE(type, Scalar([](T x, uint32_t at, uint32_t length, bool is_signed) {
                             return Extract(x, at, length, is_signed);
                           }));
  b.Write(type, b.Apply(extract, {b.Read(1, type), b.Read(2, kB32), b.Read(3, kB32),
                                  b.Constant(type.is_signed())}));
}

void BindInsert(Binder& b) {
  Type type = TakeWord(b);
  Operation insert = LANE(type, Scalar([](T field, T x, uint8_t at, uint8_t length) {
                            if (at >= 8 * sizeof(T)) return x;
                            T mask = LowBits<T>(length) << at;
                            return T((x & ~mask) | (field << at & mask));
                          }));
  b.Write(type,
          b.Apply(insert, {b.Read(1, type), b.Read(2, type), b.Read(3, kB32), b.Read(4, kB32)}));
}

void BindMask(Binder& b) {
  bool clamps = b.NeedOne({"wrap", "clamp"});
  Type type = b.TakeType({"b32"});
  Operation mask = Scalar([](uint32_t at, uint32_t length, bool clamp) {
    if (!clamp) at &= 31, length &= 31;
    return at < 32 ? LowBits<uint32_t>(length) << at : 0;
  });
  b.Write(type, b.Apply(mask, {b.Read(1, type), b.Read(2, type), b.Constant(clamps)}));
}

void BindExtend(Binder& b) {
  bool clamps = b.NeedOne({"wrap", "clamp"});
  Type type = b.TakeType({"u32", "s32"});
  Operation extend = Scalar([](uint32_t x, uint32_t length, bool clamp, bool is_signed) {
    return Extract(x, 0, clamp ? std::min(length, 32u) : length & 31, is_signed);
  });
  b.Write(type, b.Apply(extend, {b.Read(1, type), b.Read(2, type), b.Constant(clamps),
                                 b.Constant(type.is_signed())}));
}

void BindPermute(Binder& b) {
  // For each mode, the four selectors that its two low bits choose from.
  constexpr uint64_t kSelectors[] = {0x6543'5432'4321'3210, 0x0123'7012'6701'5670,
                                     0x3333'2222'1111'0000, 0x3333'3222'3211'3210,
                                     0x3210'2210'1110'0000, 0x3232'1010'3232'1010};
  int mode = b.TakeOne({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  Type type = b.TakeType({"b32"});
  Value selector = b.Read(3, type);
  if (mode >= 0) {
    selector =
        b.Apply(Scalar([](uint32_t c, uint64_t table) { return uint32_t(table >> c % 4 * 16); }),
                {selector, b.Constant(kSelectors[mode], true)});
  }
  Operation permute = Simd([](uint32_t x, uint32_t y, uint32_t selectors) {
    auto byte = [&](int i) {
      uint32_t s = selectors >> 4 * i, value = (s & 4 ? y : x) >> (s & 3) * 8 & 0xff;
      return (s & 8 ? (value >> 7) * 0xff : value) << 8 * i;
    };
    return byte(0) | byte(1) | byte(2) | byte(3);
  });
  b.Write(type, b.Apply(permute, {b.Read(1, type), b.Read(2, type), selector}));
}

}  // namespace

Value Not(Binder& b, Value predicate) {
  return b.Apply(Simd([](uint32_t x) { return ~x; }), {predicate});
}

Rules BitRules() {
  return {
      {"and", LOGIC(x & y)}, {"or", LOGIC(x | y)},  {"xor", LOGIC(x ^ y)}, {"not", BindNot},
      {"cnot", BindNot},     {"lop3", BindLookUp},  {"shl", BindShift},    {"shr", BindShift},
      {"shf", BindFunnel},   {"popc", BindCount},   {"clz", BindCount},    {"bfind", BindFind},
      {"fns", BindFindNth},  {"brev", BindReverse}, {"bfe", BindExtract},  {"bfi", BindInsert},
      {"bmsk", BindMask},    {"szext", BindExtend}, {"prmt", BindPermute},
  };
}

}  // namespace jaxkern::cpu
