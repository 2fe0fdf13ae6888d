// Stands in for PyTorch's small numeric helpers.
#pragma once
#include "jaxkern/std_limits.h"

namespace c10 {
template <class _Tp> constexpr _Tp pi = _Tp(3.141592653589793238462643383279502);

namespace cuda::compat {
#define __JK_UNARY_AS(__name, __f)                                   \
  __device__ inline float __name(float __x) { return ::__f##f(__x); } \
  __device__ inline double __name(double __x) { return ::__f(__x); }
#define __JK_BINARY_AS(__name, __f)                                                 \
  __device__ inline float __name(float __x, float __y) { return ::__f##f(__x, __y); } \
  __device__ inline double __name(double __x, double __y) { return ::__f(__x, __y); }
__JK_UNARY_AS(abs, fabs) __JK_UNARY_AS(exp, exp) __JK_UNARY_AS(ceil, ceil)
__JK_UNARY_AS(floor, floor) __JK_UNARY_AS(log, log) __JK_UNARY_AS(log1p, log1p)
__JK_UNARY_AS(sqrt, sqrt) __JK_UNARY_AS(rsqrt, rsqrt) __JK_UNARY_AS(tan, tan)
__JK_UNARY_AS(tanh, tanh) __JK_UNARY_AS(normcdf, normcdf)
__JK_BINARY_AS(max, fmax) __JK_BINARY_AS(min, fmin) __JK_BINARY_AS(copysign, copysign)
#undef __JK_UNARY_AS
#undef __JK_BINARY_AS
__device__ inline float pow(float __x, float __y) { return ::powf(__x, __y); }
__device__ inline double pow(double __x, double __y) { return ::pow(__x, __y); }
__device__ inline void sincos(float __x, float* __s, float* __c) { ::sincosf(__x, __s, __c); }
__device__ inline void sincos(double __x, double* __s, double* __c) { ::sincos(__x, __s, __c); }
}  // namespace cuda::compat
}  // namespace c10

namespace at {
template <class _Tp> __device__ bool _isnan(_Tp __x) { return __x != __x; }
template <class _Tp> __device__ bool _isinf(_Tp __x) { return ::isinf(double(__x)); }

// The bounds of a float are its infinities.
template <class _Tp> struct numeric_limits {
  using _Std = ::std::numeric_limits<_Tp>;
  static_assert(_Std::is_specialized, "at::numeric_limits is for numbers");
  __device__ static _Tp lowest() { return _Std::lowest(); }
  __device__ static _Tp max() { return _Std::max(); }
  __device__ static _Tp lower_bound() { return _Std::has_infinity ? _Tp(-_Std::infinity()) : lowest(); }
  __device__ static _Tp upper_bound() { return _Std::has_infinity ? _Tp(_Std::infinity()) : max(); }
};
}  // namespace at
