// Stands in for those of Thrust's algorithms that one thread runs. In a kernel, `thrust::device`
// means that too.
#pragma once
namespace thrust {

// These give way to Thrust's own, which some versions define along with the iterators.
namespace __policies {
struct __in_thread {};
__device__ constexpr __in_thread seq{}, device{};
}  // namespace __policies
using namespace __policies;
struct __any_policy {
  template <class _Tp> __device__ __any_policy(const _Tp&) {}
};

struct __sum {
  template <class _Tp, class _Up> __device__ auto operator()(const _Tp& __a, const _Up& __b) const {
    return __a + __b;
  }
};
struct __before {
  template <class _Tp> __device__ bool operator()(const _Tp& __a, const _Tp& __b) const {
    return __a < __b;
  }
};
template <class _It> __device__ auto __value_of(_It __at) { return *__at; }

#define __JK_ALGORITHM(_Result, __name, ...) \
  __device__ _Result __name(__any_policy __how, _It __first, _It __last, __VA_ARGS__)

template <class _It, class _Tp, class _Op = __sum>
__JK_ALGORITHM(_Tp, reduce, _Tp __total, _Op __op = {}) {
  for (; __first != __last; ++__first) __total = __op(__total, *__first);
  return __total;
}
template <class _It> __device__ auto reduce(__any_policy __how, _It __first, _It __last) {
  return reduce(__how, __first, __last, decltype(__value_of(__first))(0));
}
template <class _It, class _Out, class _Op = __sum>
__JK_ALGORITHM(_Out, inclusive_scan, _Out __out, _Op __op = {}) {
  if (__first == __last) return __out;
  auto __total = *__first;
  for (*__out = __total; ++__first != __last; *++__out = __total) __total = __op(__total, *__first);
  return ++__out;
}
template <class _It, class _Out, class _Tp, class _Op = __sum>
__JK_ALGORITHM(_Out, exclusive_scan, _Out __out, _Tp __total, _Op __op = {}) {
  for (; __first != __last; ++__first, ++__out) {
    const auto __next = *__first;  // The output may be the input.
    *__out = __total;
    __total = __op(__total, __next);
  }
  return __out;
}
template <class _It, class _Out> __JK_ALGORITHM(_Out, exclusive_scan, _Out __out) {
  return exclusive_scan(__how, __first, __last, __out, decltype(__value_of(__first))(0));
}
template <class _It, class _Tp> __JK_ALGORITHM(void, fill, const _Tp& __x) {
  for (; __first != __last; ++__first) *__first = __x;
}
template <class _It, class _Out> __JK_ALGORITHM(_Out, copy, _Out __out) {
  for (; __first != __last; ++__first, ++__out) *__out = *__first;
  return __out;
}
template <class _It, class _Less = __before> __JK_ALGORITHM(_It, min_element, _Less __less = {}) {
  for (_It __at = __first; __at != __last; ++__at)
    if (__less(*__at, *__first)) __first = __at;
  return __first;
}
template <class _It, class _Less = __before> __JK_ALGORITHM(_It, max_element, _Less __less = {}) {
  for (_It __at = __first; __at != __last; ++__at)
    if (__less(*__first, *__at)) __first = __at;
  return __first;
}
template <class _It, class _Tp> __JK_ALGORITHM(_It, find, const _Tp& __x) {
  while (__first != __last && !(*__first == __x)) ++__first;
  return __first;
}
// By insertion, which is stable and needs no memory.
template <class _It, class _Less = __before> __JK_ALGORITHM(void, stable_sort, _Less __less = {}) {
  for (_It __next = __first; __next != __last; ++__next) {
    const auto __x = __value_of(__next);
    _It __at = __next;
    for (; __at != __first && __less(__x, *(__at - 1)); --__at) *__at = *(__at - 1);
    *__at = __x;
  }
}
template <class _It, class _Less = __before> __JK_ALGORITHM(void, sort, _Less __less = {}) {
  stable_sort(__how, __first, __last, __less);
}
#define __JK_BISECT(__name, __is_before)                                   \
  template <class _It, class _Tp> __JK_ALGORITHM(_It, __name, const _Tp& __x) { \
    while (__first != __last) {                                            \
      _It __at = __first + (__last - __first) / 2;                         \
      if (__is_before) __first = __at + 1;                                 \
      else __last = __at;                                                  \
    }                                                                      \
    return __first;                                                        \
  }
__JK_BISECT(lower_bound, *__at < __x)
__JK_BISECT(upper_bound, !(__x < *__at))
#undef __JK_BISECT
#undef __JK_ALGORITHM

}  // namespace thrust
