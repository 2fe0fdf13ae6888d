// Stands in for PyTorch's 8-bit floats, which compute through float. They do not saturate.
#pragma once
#include <cuda_fp8.h>

#include "jaxkern/std_limits.h"

#define __JK_FLOAT8(_Tp, _Kind, _Max, _Min)                                                     \
  namespace c10 {                                                                               \
  struct _Tp {                                                                                  \
    unsigned char x;                                                                            \
    struct from_bits_t {};                                                                      \
    __device__ static constexpr from_bits_t from_bits() { return {}; }                          \
    _Tp() = default;                                                                            \
    __device__ constexpr _Tp(unsigned char __bits, from_bits_t) : x(__bits) {}                  \
    __device__ _Tp(float __value) : x(__nv_cvt_float_to_fp8(__value, __NV_NOSAT, _Kind)) {}     \
    __device__ operator float() const { return __half2float(__nv_cvt_fp8_to_halfraw(x, _Kind)); } \
  };                                                                                            \
  __JK_OPERATOR(_Tp, +) __JK_OPERATOR(_Tp, -) __JK_OPERATOR(_Tp, *) __JK_OPERATOR(_Tp, /)       \
  __device__ inline _Tp operator-(_Tp __a) { return -float(__a); }                              \
  }                                                                                             \
  namespace at { using c10::_Tp; }                                                              \
  namespace torch { using c10::_Tp; }                                                           \
  template <> struct std::numeric_limits<c10::_Tp> {                                            \
    static constexpr bool is_specialized = true, is_signed = true, is_integer = false;          \
    __device__ static constexpr c10::_Tp max() { return {_Max, c10::_Tp::from_bits()}; }        \
    __device__ static constexpr c10::_Tp lowest() { return {_Max | 128, c10::_Tp::from_bits()}; } \
    __device__ static constexpr c10::_Tp min() { return {_Min, c10::_Tp::from_bits()}; }        \
  };
// With another of its type or an integer the result is rounded, and with a float it is not.
#define __JK_MIXED(_Tp, __op, _Other, _Result)                                                  \
  __device__ inline _Result operator __op(_Tp __a, _Other __b) {                                \
    return _Result(float(__a)) __op _Result(__b);                                               \
  }                                                                                             \
  __device__ inline _Result operator __op(_Other __a, _Tp __b) {                                \
    return _Result(__a) __op _Result(float(__b));                                               \
  }
#define __JK_OPERATOR(_Tp, __op)                                                                \
  __device__ inline _Tp operator __op(_Tp __a, _Tp __b) { return float(__a) __op float(__b); }  \
  __JK_MIXED(_Tp, __op, float, float) __JK_MIXED(_Tp, __op, double, double)                     \
  __JK_MIXED(_Tp, __op, int, _Tp) __JK_MIXED(_Tp, __op, __JK_INT64, _Tp)

__JK_FLOAT8(Float8_e4m3fn, __NV_E4M3, 0x7e, 0x08)
__JK_FLOAT8(Float8_e5m2, __NV_E5M2, 0x7b, 0x04)
#undef __JK_FLOAT8
#undef __JK_OPERATOR
#undef __JK_MIXED
