// Asks where the structs that a kernel points to have members x, y, z and w. It follows probe.h and
// the user's source, so all its other names are reserved ones.
#pragma once
namespace __jk {

// A member of type T at the offset n is spelled T[n + 1]. One that is absent is void.
template <class _Pointer, int _Lane, class = void> struct __lane : __type<void> {};
template <class _Member, size_t _Offset> using __at = _Member[_Offset + 1];
template <class _Member, class _Tp> __device__ void __is_member(_Member _Tp::*);

#define __JK_AT(__name) __at<decltype(_Tp::__name), size_t(__INTADDR__(&((_Tp*)0)->__name))>
#define __JK_LANE(__index, __name)                                                                 \
  template <class _Tp>                                                                             \
  struct __lane<_Tp*, __index, decltype(__is_member(&_Tp::__name), void(sizeof(__JK_AT(__name))))> \
      : __type<__JK_AT(__name)> {}
#if !(defined(x) || defined(y) || defined(z) || defined(w))
__JK_LANE(0, x);
__JK_LANE(1, y);
__JK_LANE(2, z);
__JK_LANE(3, w);
#endif

// Four types for each of a kernel's parameters.
template <class... _Ts> struct __lanes {
  template <class _Out> __device__ static constexpr void __write(_Out& __out) {
    ((__lane<_Ts, 0>::__write(__out), __lane<_Ts, 1>::__write(__out),
      __lane<_Ts, 2>::__write(__out), __lane<_Ts, 3>::__write(__out)),
     ...);
  }
};
template <class... _Ts> __device__ __lanes<_Ts...> __lanes_of(void (*)(_Ts...));

}  // namespace __jk
