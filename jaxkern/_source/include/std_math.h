// The overloads of <cmath> that NVRTC lacks: integers and mixed types are computed as double.
// A macro here is called for each function that the source uses.
#pragma once
namespace __jk {
template <class _Tp> struct __number {};
struct __real {
  using __any = int;
};
struct __whole : __real {
  using __integer = int;
};
template <> struct __number<float> : __real {};
template <> struct __number<double> : __real {};
#define __JK_WHOLE(_Tp)                               \
  template <> struct __number<signed _Tp> : __whole {}; \
  template <> struct __number<unsigned _Tp> : __whole {};
__JK_WHOLE(char) __JK_WHOLE(short) __JK_WHOLE(int) __JK_WHOLE(long) __JK_WHOLE(long long)
#undef __JK_WHOLE
template <> struct __number<char> : __whole {};
template <> struct __number<bool> : __whole {};
}  // namespace __jk

#define __JK_IS(_Tp, __kind) typename ::__jk::__number<_Tp>::__kind = 0
#define __JK_UNARY(__f) \
  template <class _Tp, __JK_IS(_Tp, __integer)> __device__ auto __f(_Tp __x) { return __f(double(__x)); }
#define __JK_SCALING(__f)                                                               \
  template <class _Tp, __JK_IS(_Tp, __integer)> __device__ double __f(_Tp __x, int __n) { \
    return __f(double(__x), __n);                                                       \
  }
#define __JK_BINARY(__f)                                                    \
  template <class _Tp, class _Up, __JK_IS(_Tp, __any), __JK_IS(_Up, __any)> \
  __device__ double __f(_Tp __x, _Up __y) {                                 \
    return __f(double(__x), double(__y));                                   \
  }
#define __JK_TERNARY(__f)                                                              \
  template <class _Tp, class _Up, class _Vp, __JK_IS(_Tp, __any), __JK_IS(_Up, __any), \
            __JK_IS(_Vp, __any)>                                                       \
  __device__ double __f(_Tp __x, _Up __y, _Vp __z) {                                   \
    return __f(double(__x), double(__y), double(__z));                                 \
  }
