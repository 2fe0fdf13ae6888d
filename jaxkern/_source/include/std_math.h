// The overloads of <cmath> that NVRTC lacks: integers and mixed types are computed as double.
#pragma once
#include "jaxkern/std_type_traits.h"

#define __JK_UNARY(__f)                                                          \
  template <class _Tp, std::enable_if_t<std::is_integral<_Tp>::value, int> = 0>  \
  __device__ auto __f(_Tp __x) {                                                 \
    return __f(double(__x));                                                     \
  }
#define __JK_BINARY(__f)                                                                     \
  template <class _Tp, class _Up,                                                            \
            std::enable_if_t<std::is_arithmetic_v<_Tp> && std::is_arithmetic_v<_Up>, int> = 0> \
  __device__ double __f(_Tp __x, _Up __y) {                                                  \
    return __f(double(__x), double(__y));                                                    \
  }
__JK_UNARY(acos) __JK_UNARY(acosh) __JK_UNARY(asin) __JK_UNARY(asinh) __JK_UNARY(atan)
__JK_UNARY(atanh) __JK_UNARY(cbrt) __JK_UNARY(ceil) __JK_UNARY(cos) __JK_UNARY(cosh)
__JK_UNARY(erf) __JK_UNARY(erfc) __JK_UNARY(exp) __JK_UNARY(exp2) __JK_UNARY(expm1)
__JK_UNARY(fabs) __JK_UNARY(floor) __JK_UNARY(lgamma) __JK_UNARY(llrint) __JK_UNARY(llround)
__JK_UNARY(log) __JK_UNARY(log10) __JK_UNARY(log1p) __JK_UNARY(log2) __JK_UNARY(lrint)
__JK_UNARY(lround) __JK_UNARY(nearbyint) __JK_UNARY(rint) __JK_UNARY(round) __JK_UNARY(sin)
__JK_UNARY(sinh) __JK_UNARY(sqrt) __JK_UNARY(tan) __JK_UNARY(tanh) __JK_UNARY(tgamma)
__JK_UNARY(trunc) __JK_UNARY(isnan) __JK_UNARY(isinf) __JK_UNARY(isfinite) __JK_UNARY(signbit)
__JK_BINARY(atan2) __JK_BINARY(copysign) __JK_BINARY(fdim) __JK_BINARY(fmax) __JK_BINARY(fmin)
__JK_BINARY(fmod) __JK_BINARY(hypot) __JK_BINARY(nextafter) __JK_BINARY(pow) __JK_BINARY(remainder)
#undef __JK_UNARY
#undef __JK_BINARY
