// Stands in for PyTorch's 16-bit floats. Unlike CUDA's, they mix with other numbers, through float.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "jaxkern/std_limits.h"

#define __JK_MIXED(_Tp, __op, _Other, _Result)                           \
  __device__ inline _Result operator __op(_Tp __a, _Other __b) {         \
    return _Result(float(__a)) __op _Result(__b);                        \
  }                                                                      \
  __device__ inline _Result operator __op(_Other __a, _Tp __b) {         \
    return _Result(__a) __op _Result(float(__b));                        \
  }
#define __JK_OPERATOR(_Tp, __op, __assign)                                                    \
  __device__ inline _Tp operator __op(const _Tp& __a, const _Tp& __b) {                       \
    return float(__a) __op float(__b);                                                        \
  }                                                                                           \
  __device__ inline _Tp& operator __assign(_Tp& __a, const _Tp& __b) {                        \
    return __a = __a __op __b;                                                                \
  }                                                                                           \
  __device__ inline float& operator __assign(float& __a, const _Tp& __b) {                    \
    return __a __assign float(__b);                                                           \
  }                                                                                           \
  __JK_MIXED(_Tp, __op, float, float) __JK_MIXED(_Tp, __op, double, double)                   \
  __JK_MIXED(_Tp, __op, int, _Tp) __JK_MIXED(_Tp, __op, long, _Tp)                            \
  __JK_MIXED(_Tp, __op, long long, _Tp)
#define __JK_FLOAT(_Tp, _Cuda, __round, __widen, __to_bits, __from_bits)                      \
  struct alignas(2) _Tp {                                                                     \
    unsigned short x;                                                                         \
    struct from_bits_t {};                                                                    \
    __device__ static constexpr from_bits_t from_bits() { return {}; }                        \
    _Tp() = default;                                                                          \
    __device__ constexpr _Tp(unsigned short __bits, from_bits_t) : x(__bits) {}               \
    __device__ _Tp(float __value) : x(__to_bits(__round(__value))) {}                         \
    __device__ _Tp(const _Cuda& __value) : x(__to_bits(__value)) {}                           \
    __device__ operator float() const { return __widen(__from_bits(x)); }                     \
    __JK_EXPLICIT __device__ operator _Cuda() const { return __from_bits(x); }                \
  };                                                                                          \
  __device__ inline _Tp operator-(const _Tp& __a) { return -float(__a); }                     \
  __device__ inline _Tp __ldg(const _Tp* __p) { return _Tp(::__ldg(&__p->x), _Tp::from_bits()); } \
  __JK_OPERATOR(_Tp, +, +=) __JK_OPERATOR(_Tp, -, -=)                                         \
  __JK_OPERATOR(_Tp, *, *=) __JK_OPERATOR(_Tp, /, /=)

namespace c10 {
#define __JK_EXPLICIT
__JK_FLOAT(Half, __half, __float2half, __half2float, __half_as_ushort, __ushort_as_half)
#undef __JK_EXPLICIT
#define __JK_EXPLICIT explicit
__JK_FLOAT(BFloat16, __nv_bfloat16, __float2bfloat16, __bfloat162float, __bfloat16_as_ushort,
           __ushort_as_bfloat16)

// These keep CUDA's operators on __half, which Half converts to, out of the choice.
#define __JK_COMPARISON(__op)                                        \
  template <class _Tp, class = typename _Tp::from_bits_t>            \
  __device__ bool operator __op(const _Tp& __a, const _Tp& __b) {    \
    return float(__a) __op float(__b);                               \
  }
__JK_COMPARISON(==) __JK_COMPARISON(!=) __JK_COMPARISON(<) __JK_COMPARISON(>)
__JK_COMPARISON(<=) __JK_COMPARISON(>=)
}  // namespace c10

#undef __JK_COMPARISON
#undef __JK_EXPLICIT
#undef __JK_FLOAT
#undef __JK_OPERATOR
#undef __JK_MIXED

namespace at {
using c10::BFloat16, c10::Half;
}
namespace torch {
using c10::BFloat16, c10::Half;
}
namespace std {
template <> struct numeric_limits<c10::Half> : __float_limits<c10::Half, unsigned short, 11> {};
template <>
struct numeric_limits<c10::BFloat16> : __float_limits<c10::BFloat16, unsigned short, 8> {};
}  // namespace std
