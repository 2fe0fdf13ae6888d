// Stands in for the small parts of <algorithm>, <numeric> and <utility> that kernels use.
#pragma once
#define __JK_CONSTEXPR __host__ __device__ constexpr
namespace std {

template <class _Tp> __JK_CONSTEXPR const _Tp& min(const _Tp& __a, const _Tp& __b) {
  return __b < __a ? __b : __a;
}
template <class _Tp> __JK_CONSTEXPR const _Tp& max(const _Tp& __a, const _Tp& __b) {
  return __a < __b ? __b : __a;
}
template <class _Tp, class _Less>
__JK_CONSTEXPR const _Tp& min(const _Tp& __a, const _Tp& __b, _Less __less) {
  return __less(__b, __a) ? __b : __a;
}
template <class _Tp, class _Less>
__JK_CONSTEXPR const _Tp& max(const _Tp& __a, const _Tp& __b, _Less __less) {
  return __less(__a, __b) ? __b : __a;
}
template <class _Tp>
__JK_CONSTEXPR const _Tp& clamp(const _Tp& __x, const _Tp& __low, const _Tp& __high) {
  return __x < __low ? __low : __high < __x ? __high : __x;
}
template <class _It> __JK_CONSTEXPR _It min_element(_It __first, _It __last) {
  for (_It __i = __first; __i != __last; ++__i)
    if (*__i < *__first) __first = __i;
  return __first;
}
template <class _It> __JK_CONSTEXPR _It max_element(_It __first, _It __last) {
  for (_It __i = __first; __i != __last; ++__i)
    if (*__first < *__i) __first = __i;
  return __first;
}
template <class _Tp> __JK_CONSTEXPR _Tp min(initializer_list<_Tp> __values) {
  return *std::min_element(__values.begin(), __values.end());
}
template <class _Tp> __JK_CONSTEXPR _Tp max(initializer_list<_Tp> __values) {
  return *std::max_element(__values.begin(), __values.end());
}
template <class _Tp> __JK_CONSTEXPR void swap(_Tp& __a, _Tp& __b) {
  _Tp __old = static_cast<_Tp&&>(__a);
  __a = static_cast<_Tp&&>(__b);
  __b = static_cast<_Tp&&>(__old);
}
template <class _It, class _Tp> __JK_CONSTEXPR void fill(_It __first, _It __last, const _Tp& __x) {
  while (__first != __last) *__first++ = __x;
}
template <class _It, class _Size, class _Tp>
__JK_CONSTEXPR _It fill_n(_It __first, _Size __count, const _Tp& __x) {
  for (; __count > 0; --__count) *__first++ = __x;
  return __first;
}
template <class _It, class _Out> __JK_CONSTEXPR _Out copy(_It __first, _It __last, _Out __out) {
  while (__first != __last) *__out++ = *__first++;
  return __out;
}
template <class _It, class _Size, class _Out>
__JK_CONSTEXPR _Out copy_n(_It __first, _Size __count, _Out __out) {
  for (; __count > 0; --__count) *__out++ = *__first++;
  return __out;
}
template <class _It> __JK_CONSTEXPR void reverse(_It __first, _It __last) {
  while (__first != __last && __first != --__last) std::swap(*__first++, *__last);
}
template <class _It, class _Tp>
__JK_CONSTEXPR _It lower_bound(_It __first, _It __last, const _Tp& __x) {
  while (__first != __last) {
    _It __middle = __first + (__last - __first) / 2;
    if (*__middle < __x) __first = __middle + 1;
    else __last = __middle;
  }
  return __first;
}
template <class _It, class _Tp>
__JK_CONSTEXPR _It upper_bound(_It __first, _It __last, const _Tp& __x) {
  while (__first != __last) {
    _It __middle = __first + (__last - __first) / 2;
    if (__x < *__middle) __last = __middle;
    else __first = __middle + 1;
  }
  return __first;
}
template <class _It, class _Tp> __JK_CONSTEXPR _Tp accumulate(_It __first, _It __last, _Tp __sum) {
  while (__first != __last) __sum = __sum + *__first++;
  return __sum;
}
template <class _It, class _Tp> __JK_CONSTEXPR void iota(_It __first, _It __last, _Tp __x) {
  while (__first != __last) *__first++ = __x++;
}

}  // namespace std
#undef __JK_CONSTEXPR
