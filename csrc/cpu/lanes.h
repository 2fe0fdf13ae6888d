// A register is 32 lanes wide, so one dispatch serves a warp. This turns functions of scalars
// into loops over lanes that the compiler vectorises.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// Precedes a loop whose output may be one of its inputs, but overlaps none in any other way.
#ifdef __clang__
#define JAXKERN_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define JAXKERN_INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

namespace jaxkern::cpu {

constexpr int kLanes = 32;
using Mask = uint32_t;  // a set of lanes
constexpr Mask kAllLanes = ~Mask{0};

// What memory holds before it is written: NaN in every float format of 16 bits or more.
constexpr uint32_t kPoison = 0x7fff7fff;

constexpr auto kLaneBits = [] {
  std::array<Mask, kLanes> bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = Mask{1} << lane;
  return bits;
}();

inline int First(Mask lanes) { return std::countr_zero(lanes); }

// For `for (int lane : Each(mask))`.
struct Each {
  Mask rest;

  explicit Each(Mask lanes) : rest(lanes) {}
  Each begin() const { return *this; }
  Each end() const { return Each(0); }
  int operator*() const { return First(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const Each&) const = default;
};

// A lane is 64 bits for types of that size and 32 for the others. A predicate is 0 or all ones.
template <class T>
using Lane = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
T FromLane(Lane<T> bits) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(bits);
  } else {
    return T(bits);
  }
}

template <class T>
Lane<T> ToLane(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<Lane<T>>(value);
  } else if constexpr (std::is_same_v<T, bool>) {
    return value ? ~0u : 0;
  } else {
    return Lane<T>(value);
  }
}

// The lanes for which `test` holds.
template <class Test>
Mask Where(Test test) {
  Mask lanes = 0;
  JAXKERN_INDEPENDENT
  for (int i = 0; i < kLanes; ++i) lanes |= kLaneBits[i] & -Mask(test(i));
  return lanes;
}

// `condition ? a : b`, which a vectoriser never takes for a branch.
template <class T>
T Choose(bool condition, T a, T b) {
  return (a & -T(condition)) | (b & ~-T(condition));
}

template <class T>
void Blend(T* to, const T* from, Mask lanes) {
  JAXKERN_INDEPENDENT
  for (int i = 0; i < kLanes; ++i) to[i] = Choose(lanes & kLaneBits[i], from[i], to[i]);
}

template <class T>
T Peek(const char* data) {
  T value;
  std::memcpy(&value, data, sizeof value);
  return value;
}

// `Fast(Body)` is the function `Body`, compiled for the widest vectors that this processor has.
template <auto Body>
struct Versions;

template <class Result, class... Args, Result (*Body)(Args...)>
struct Versions<Body> {
  [[gnu::flatten]] static Result Plain(Args... args) { return Body(args...); }
#ifdef __x86_64__
  [[gnu::flatten, gnu::target("avx2,fma,bmi,bmi2,popcnt")]] static Result Wide(Args... args) {
    return Body(args...);
  }
#endif
};

bool HasWideVectors();

template <auto Body>
auto Fast() {
#ifdef __x86_64__
  if (HasWideVectors()) return &Versions<Body>::Wide;
#endif
  return &Versions<Body>::Plain;
}

// A register. Constants are registers that are filled already, and invariants are those that a
// thread has alike in every block.
struct Value {
  enum Bank : uint8_t { kFrame, kConstant, kInvariant };

  uint32_t offset = 0;
  Bank bank = kConstant;
  bool wide = false;
};

using Banks = std::byte* const*;

// Computes at least the given lanes of the result from up to four registers.
using Kernel = void (*)(void* result, const Value* sources, Banks banks, Mask lanes);

struct Operation {
  Kernel kernel;
  int arity;
  unsigned wide;  // bit 0 for the result, and then one for each source
};

template <class F, class Signature = decltype(&F::operator())>
struct Lanewise;

template <class F, class R, class... Args>
struct Lanewise<F, R (F::*)(Args...) const> {
  template <size_t... k>
  static Lane<R> At(const void* const* in, int lane, std::index_sequence<k...>) {
    return ToLane<R>(F{}(FromLane<Args>(static_cast<const Lane<Args>*>(in[k])[lane])...));
  }

  template <bool kEveryLane>
  static void Run(void* result, const Value* sources, Banks banks, Mask lanes) {
    const void* in[sizeof...(Args)];
#pragma GCC unroll 4
    for (size_t k = 0; k < sizeof...(Args); ++k) in[k] = banks[sources[k].bank] + sources[k].offset;
    auto* out = static_cast<Lane<R>*>(result);
    if constexpr (kEveryLane) {
      JAXKERN_INDEPENDENT
      for (int i = 0; i < kLanes; ++i) out[i] = At(in, i, std::index_sequence_for<Args...>());
    } else {
      for (int i : Each(lanes)) out[i] = At(in, i, std::index_sequence_for<Args...>());
    }
  }

  static Operation Describe(Kernel kernel) {
    unsigned wide = sizeof(R) == 8, bit = 0;
    ((wide |= (sizeof(Args) == 8) << ++bit), ...);
    return {kernel, sizeof...(Args), wide};
  }
};

// The operation of a lambda that is cheap and branch-free. It also runs on the idle lanes.
template <class F>
Operation Simd(F) {
  return Lanewise<F>::Describe(Fast<&Lanewise<F>::template Run<true>>());
}

// The operation of any other lambda.
template <class F>
Operation Scalar(F) {
  return Lanewise<F>::Describe(&Lanewise<F>::template Run<false>);
}

}  // namespace jaxkern::cpu
