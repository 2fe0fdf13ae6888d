// NVRTC has a pow(float, int) that gives a float, where C++11 computes in double. No overload can
// beat it, so `pow` becomes a macro for this function, in CUDA's headers as in the source.
#pragma once
#include "jaxkern/std_math.h"

__device__ inline float __jk_pow(float __x, float __y) { return pow(__x, __y); }
__device__ inline double __jk_pow(double __x, double __y) { return pow(__x, __y); }
__JK_BINARY(__jk_pow)
namespace std {
using ::__jk_pow;
}
