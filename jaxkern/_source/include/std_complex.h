// Stands in for std::complex. It computes as CUDA's does, but is only as aligned as its parts.
#pragma once
#include <cuda/std/complex>
namespace std {

template <class _Tp> struct complex {
  using value_type = _Tp;
  using _Cuda = ::cuda::std::complex<_Tp>;
  _Tp __re_, __im_;

  __device__ constexpr complex(const _Tp& __x = _Tp(), const _Tp& __y = _Tp()) : __re_(__x), __im_(__y) {}
  template <class _Up> __device__ constexpr complex(const complex<_Up>& __z) : __re_(__z.__re_), __im_(__z.__im_) {}
  template <class _Up>
  __device__ constexpr complex(const ::cuda::std::complex<_Up>& __z) : __re_(__z.real()), __im_(__z.imag()) {}
  __device__ constexpr operator _Cuda() const { return {__re_, __im_}; }

  __device__ constexpr _Tp real() const { return __re_; }
  __device__ constexpr _Tp imag() const { return __im_; }
  __device__ constexpr void real(_Tp __x) { __re_ = __x; }
  __device__ constexpr void imag(_Tp __y) { __im_ = __y; }

#define __JK_ASSIGN(__op, __assign)                                                      \
  template <class _Up> __device__ constexpr complex& operator __assign(const _Up& __b) { \
    return *this = _Cuda(*this) __op _Cuda(complex(__b));                                \
  }                                                                                      \
  __device__ constexpr complex& operator __assign(const _Tp& __b) {                      \
    return *this = _Cuda(*this) __op __b;                                                \
  }
  __JK_ASSIGN(+, +=) __JK_ASSIGN(-, -=) __JK_ASSIGN(*, *=) __JK_ASSIGN(/, /=)
#undef __JK_ASSIGN
};

template <class _Tp> __device__ constexpr _Tp __for_cuda(const _Tp& __x) { return __x; }
template <class _Tp> __device__ constexpr ::cuda::std::complex<_Tp> __for_cuda(const complex<_Tp>& __z) {
  return __z;
}
template <class _Tp> __device__ constexpr _Tp __from_cuda(const _Tp& __x) { return __x; }
template <class _Tp> __device__ constexpr complex<_Tp> __from_cuda(const ::cuda::std::complex<_Tp>& __z) {
  return __z;
}

template <class _Tp> __device__ constexpr complex<_Tp> operator+(const complex<_Tp>& __z) { return __z; }
template <class _Tp> __device__ constexpr complex<_Tp> operator-(const complex<_Tp>& __z) {
  return -__for_cuda(__z);
}
#define __JK_PAIR(__op, _Left, _Right)                                                   \
  template <class _Tp> __device__ constexpr auto operator __op(const _Left& __a, const _Right& __b) { \
    return __from_cuda(__for_cuda(__a) __op __for_cuda(__b));                            \
  }
#define __JK_OPERATOR(__op)                                                              \
  __JK_PAIR(__op, complex<_Tp>, complex<_Tp>)                                            \
  __JK_PAIR(__op, complex<_Tp>, _Tp) __JK_PAIR(__op, _Tp, complex<_Tp>)                  \
  __JK_PAIR(__op, complex<_Tp>, ::cuda::std::complex<_Tp>)                               \
  __JK_PAIR(__op, ::cuda::std::complex<_Tp>, complex<_Tp>)
__JK_OPERATOR(+) __JK_OPERATOR(-) __JK_OPERATOR(*) __JK_OPERATOR(/) __JK_OPERATOR(==) __JK_OPERATOR(!=)
#undef __JK_OPERATOR
#undef __JK_PAIR

// The second of each pair is for CUDA's own numbers. It is less specialised than CUDA's function,
// and so loses to it where lookup finds both.
#define __JK_FORWARD(__f)                                                              \
  template <class _Tp, class... _Rest>                                                 \
  __device__ constexpr auto __f(const complex<_Tp>& __z, const _Rest&... __rest) {     \
    return __from_cuda(::cuda::std::__f(__for_cuda(__z), __for_cuda(__rest)...));      \
  }                                                                                    \
  template <template <class> class _Complex, class _Tp, class... _Rest>                \
  __device__ constexpr auto __f(const _Complex<_Tp>& __z, const _Rest&... __rest)      \
      -> decltype(::cuda::std::__f(__z, __rest...)) {                                  \
    return ::cuda::std::__f(__z, __rest...);                                           \
  }
__JK_FORWARD(abs) __JK_FORWARD(exp) __JK_FORWARD(log) __JK_FORWARD(log10) __JK_FORWARD(pow)
__JK_FORWARD(sqrt) __JK_FORWARD(sin) __JK_FORWARD(cos) __JK_FORWARD(tan) __JK_FORWARD(sinh)
__JK_FORWARD(cosh) __JK_FORWARD(tanh) __JK_FORWARD(asin) __JK_FORWARD(acos) __JK_FORWARD(atan)
__JK_FORWARD(asinh) __JK_FORWARD(acosh) __JK_FORWARD(atanh) __JK_FORWARD(real) __JK_FORWARD(imag)
__JK_FORWARD(conj) __JK_FORWARD(norm) __JK_FORWARD(arg) __JK_FORWARD(proj)
#undef __JK_FORWARD
using ::cuda::std::real, ::cuda::std::imag, ::cuda::std::conj, ::cuda::std::norm, ::cuda::std::arg;

template <class _Tp> __device__ complex<_Tp> pow(const _Tp& __x, const complex<_Tp>& __z) {
  return ::cuda::std::pow(__x, __for_cuda(__z));
}
template <class _Tp> __device__ complex<_Tp> polar(const _Tp& __r, const _Tp& __angle = _Tp()) {
  return ::cuda::std::polar(__r, __angle);
}

}  // namespace std
