// Chooses the C++ type for an integer instruction.
#pragma once

#include "cpu/binder.h"

namespace jaxkern::cpu {

inline Type TakeInteger(Binder& b) {
  return b.TakeType({"u16", "s16", "b16", "u32", "s32", "b32", "u64", "s64", "b64"});
}

template <class Make>
Operation ForInteger(const Type& type, Make make) {
  if (type.bits == 16) return type.is_signed() ? make(int16_t()) : make(uint16_t());
  if (type.bits == 32) return type.is_signed() ? make(int32_t()) : make(uint32_t());
  return type.is_signed() ? make(int64_t()) : make(uint64_t());
}

// For operations whose low bits do not depend on the sign or on higher bits.
template <class Make>
Operation ForLane(const Type& type, Make make) {
  return type.wide() ? make(uint64_t()) : make(uint32_t());
}

// The expression, with T as the C++ type of `type`, or as the type of its lane.
#define INTEGER(type, ...) ForInteger(type, []<class T>(T) { return __VA_ARGS__; })
#define LANE(type, ...) ForLane(type, []<class T>(T) { return __VA_ARGS__; })

}  // namespace jaxkern::cpu
