// What the float instructions and the conversions share. Halves are computed as floats.
#pragma once

#include "cpu/binder.h"
#include "cpu/minifloat.h"

namespace jaxkern::cpu {

inline bool IsHalf(const Type& type) { return type.name.starts_with("f16"); }
inline bool IsBfloat(const Type& type) { return type.name.starts_with("bf16"); }

// One element of a 16-bit float type, as a float, and back again by rounding to nearest.
Value Widen(Binder& b, const Type& type, Value bits, int element);
Value Narrow(Binder& b, const Type& type, Value value);
Value PackHalves(Binder& b, Value low, Value high);

// The comparison of setp or set, for each packed element.
std::vector<Value> CompareFloats(Binder& b);

// This takes a value of the type itself, packed or not.
Value FlushSubnormals(Binder& b, const Type& type, Value value);
// These take floats or doubles.
Value Saturate(Binder& b, Value value);
Value Relu(Binder& b, Value value);

}  // namespace jaxkern::cpu
