// Stands in for the built-in functions of GCC that nvcc accepts in device code and NVRTC does not.
#pragma once
namespace __jk {

// For `typeof`, which unlike decltype gives no reference.
template <class _Tp> struct __unreferenced { using __result = _Tp; };
template <class _Tp> struct __unreferenced<_Tp&> : __unreferenced<_Tp> {};
template <class _Tp> struct __unreferenced<_Tp&&> : __unreferenced<_Tp> {};
template <class _Tp> using __bare = typename __unreferenced<_Tp>::__result;

__host__ __device__ constexpr int __ones(unsigned long long __x) {
  if (!__builtin_is_constant_evaluated()) return __popcll(__x);
  return __x ? 1 + __ones(__x & (__x - 1)) : 0;
}
template <class _Tp> __host__ __device__ constexpr int __leading(_Tp __x) {
  if (!__builtin_is_constant_evaluated()) return sizeof(_Tp) == 8 ? __clzll(__x) : __clz(__x);
  return __x ? __leading<_Tp>(__x >> 1) - 1 : 8 * sizeof(_Tp);
}
template <class _Tp> __host__ __device__ constexpr int __trailing(_Tp __x) {
  return __ones(_Tp(~__x & (__x - 1)));
}
template <class _Tp> __host__ __device__ constexpr int __first(_Tp __x) {
  return __x ? __trailing(__x) + 1 : 0;
}
template <class _Tp> __host__ __device__ constexpr int __count(_Tp __x) { return __ones(__x); }
template <class _Tp> __host__ __device__ constexpr int __odd(_Tp __x) { return __ones(__x) & 1; }
template <class _Tp> __host__ __device__ constexpr _Tp __swapped(_Tp __x) {
  _Tp __y = 0;
  for (unsigned __i = 0; __i < sizeof(_Tp); ++__i, __x >>= 8) __y = __y << 8 | (__x & 255);
  return __y;
}

}  // namespace __jk
