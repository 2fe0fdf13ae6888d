// Floats narrower than 32 bits, as bits.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "cpu/program.h"

namespace jaxkern::cpu {

constexpr uint32_t kCanonicalNan = 0x7fffffff;

// The GPU gives one NaN for all single-precision arithmetic.
inline float Canonical(float x) { return x != x ? std::bit_cast<float>(kCanonicalNan) : x; }
inline double Canonical(double x) { return x; }

// A subnormal becomes a zero of its sign.
template <class Bits>
Bits Flush(Bits bits, Bits exponent) {
  return bits & exponent ? bits : bits & ~(exponent | (exponent - 1));
}

inline float Flush(float x) {
  return std::bit_cast<float>(Flush(std::bit_cast<uint32_t>(x), 0x7f800000u));
}

inline float FromBfloat(uint32_t bits) { return std::bit_cast<float>(bits << 16); }

inline float FromHalf(uint32_t bits) {
  uint32_t magnitude = (bits & 0x7fff) << 13;
  uint32_t normal = magnitude + (magnitude >= 0x0f800000 ? 0x70000000 : 0x38000000);
  float subnormal = std::bit_cast<float>(magnitude + 0x38800000) - 0x1p-14f;
  return std::bit_cast<float>(
      (magnitude < 0x00800000 ? std::bit_cast<uint32_t>(subnormal) : normal) | (bits & 0x8000)
                                                                                   << 16);
}

// These two round to nearest.
inline uint32_t ToBfloat(float x) {
  uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline uint32_t ToHalf(float x) {
  uint32_t bits = std::bit_cast<uint32_t>(x), magnitude = bits & 0x7fffffff;
  uint32_t subnormal = std::bit_cast<uint32_t>(std::fabs(x) + 0.5f) - 0x3f000000;
  uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  uint32_t half = magnitude < 0x38800000 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return x != x ? 0x7fff : half | (bits >> 16 & 0x8000);
}

struct Format {
  int exponent_bits, mantissa_bits;
  uint32_t largest;  // the bits of the largest finite value
};

constexpr Format kHalf{5, 10, 0x7bff}, kBfloat{8, 7, 0x7f7f}, kTf32{8, 10, 0x3fbff},
    kE4m3{4, 3, 0x7e}, kE5m2{5, 2, 0x7b};

inline uint32_t RoundTo(double x, Format format, Rounding rounding, bool finite = false) {
  uint32_t sign_bit = 1u << (format.exponent_bits + format.mantissa_bits);
  if (x != x) return sign_bit - 1;
  uint32_t sign = std::signbit(x) ? sign_bit : 0;
  if (std::isinf(x)) return sign | (format.largest + !finite);
  int lowest = 2 - (1 << (format.exponent_bits - 1));
  int exponent = x == 0 ? lowest : std::max(std::ilogb(x), lowest);
  double units = std::ldexp(std::fabs(x), format.mantissa_bits - exponent);
  bool nearest = rounding == Rounding::kNearest;
  bool away = rounding == (sign ? Rounding::kDown : Rounding::kUp);
  units = nearest ? std::nearbyint(units) : away ? std::ceil(units) : std::floor(units);
  uint32_t bits = (uint32_t(exponent - lowest) << format.mantissa_bits) + uint32_t(units);
  return sign | std::min(bits, format.largest + (!finite && (nearest || away)));
}

}  // namespace jaxkern::cpu
