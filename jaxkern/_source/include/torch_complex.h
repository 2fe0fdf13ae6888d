// Stands in for c10::complex.
#pragma once
namespace c10 {

template <class _Tp> struct alignas(2 * sizeof(_Tp)) complex {
  using value_type = _Tp;
  _Tp real_ = _Tp(0), imag_ = _Tp(0);

  constexpr complex() = default;
  __device__ constexpr complex(const _Tp& __re, const _Tp& __im = _Tp())
      : real_(__re), imag_(__im) {}
  template <class _Up>
  __device__ constexpr complex(const complex<_Up>& __z) : real_(__z.real_), imag_(__z.imag_) {}

  __device__ constexpr _Tp real() const { return real_; }
  __device__ constexpr _Tp imag() const { return imag_; }
  __device__ constexpr void real(_Tp __re) { real_ = __re; }
  __device__ constexpr void imag(_Tp __im) { imag_ = __im; }
  __device__ explicit constexpr operator bool() const { return real_ || imag_; }

  using _Self = const complex&;
  __device__ friend constexpr complex operator+(_Self __a) { return __a; }
  __device__ friend constexpr complex operator-(_Self __a) { return {-__a.real_, -__a.imag_}; }
  __device__ friend constexpr complex operator+(_Self __a, _Self __b) {
    return {__a.real_ + __b.real_, __a.imag_ + __b.imag_};
  }
  __device__ friend constexpr complex operator-(_Self __a, _Self __b) {
    return {__a.real_ - __b.real_, __a.imag_ - __b.imag_};
  }
  __device__ friend constexpr complex operator*(_Self __a, _Self __b) {
    return {__a.real_ * __b.real_ - __a.imag_ * __b.imag_,
            __a.real_ * __b.imag_ + __a.imag_ * __b.real_};
  }
  __device__ friend constexpr complex operator*(_Self __a, const _Tp& __b) {
    return {__a.real_ * __b, __a.imag_ * __b};
  }
  __device__ friend constexpr complex operator*(const _Tp& __a, _Self __b) { return __b * __a; }
  __device__ friend constexpr complex operator/(_Self __a, const _Tp& __b) {
    return {__a.real_ / __b, __a.imag_ / __b};
  }
  // Scaling by the larger part keeps the denominator from overflowing.
  __device__ friend complex operator/(_Self __a, _Self __b) {
    const _Tp __scale = fmax(fabs(__b.real_), fabs(__b.imag_));
    if (__scale == _Tp(0)) return __a / __scale;
    const complex __unit{__b.real_ / __scale, -__b.imag_ / __scale};
    return __a * __unit / (__b.real_ * __unit.real_ - __b.imag_ * __unit.imag_);
  }
  __device__ friend constexpr bool operator==(_Self __a, _Self __b) {
    return __a.real_ == __b.real_ && __a.imag_ == __b.imag_;
  }
  __device__ friend constexpr bool operator!=(_Self __a, _Self __b) { return !(__a == __b); }

#define __JK_ASSIGN(__op, __assign)                                                    \
  template <class _Up> __device__ constexpr complex& operator __assign(const _Up& __b) { \
    return *this = *this __op __b;                                                     \
  }
  __JK_ASSIGN(+, +=) __JK_ASSIGN(-, -=) __JK_ASSIGN(*, *=) __JK_ASSIGN(/, /=)
#undef __JK_ASSIGN
};

template <class _Tp> __device__ complex<_Tp> polar(const _Tp& __r, const _Tp& __angle = _Tp()) {
  return {__r * ::cos(__angle), __r * ::sin(__angle)};
}

}  // namespace c10

namespace __jk_complex {
#define __JK_FUNCTION(_Result, __f) \
  template <class _Tp> __device__ _Result __f(const c10::complex<_Tp>& __z)
using c10::complex;
__JK_FUNCTION(_Tp, real) { return __z.real_; }
__JK_FUNCTION(_Tp, imag) { return __z.imag_; }
__JK_FUNCTION(_Tp, abs) { return ::hypot(__z.real_, __z.imag_); }
__JK_FUNCTION(_Tp, arg) { return ::atan2(__z.imag_, __z.real_); }
__JK_FUNCTION(_Tp, norm) { return __z.real_ * __z.real_ + __z.imag_ * __z.imag_; }
__JK_FUNCTION(complex<_Tp>, conj) { return {__z.real_, -__z.imag_}; }
__JK_FUNCTION(complex<_Tp>, exp) { return c10::polar(::exp(__z.real_), __z.imag_); }
__JK_FUNCTION(complex<_Tp>, log) { return {::log(abs(__z)), arg(__z)}; }
__JK_FUNCTION(complex<_Tp>, sqrt) {
  const _Tp __root = ::sqrt((abs(__z) + ::fabs(__z.real_)) / 2);
  const _Tp __other = __root == 0 ? 0 : ::fabs(__z.imag_) / (2 * __root);
  return {__z.real_ < 0 ? __other : __root, ::copysign(__z.real_ < 0 ? __root : __other, __z.imag_)};
}
__JK_FUNCTION(complex<_Tp>, sin) {
  return {::sin(__z.real_) * ::cosh(__z.imag_), ::cos(__z.real_) * ::sinh(__z.imag_)};
}
__JK_FUNCTION(complex<_Tp>, cos) {
  return {::cos(__z.real_) * ::cosh(__z.imag_), -::sin(__z.real_) * ::sinh(__z.imag_)};
}
template <class _Tp, class _Up>
__device__ complex<_Tp> pow(const complex<_Tp>& __z, const _Up& __power) {
  if (!__z) return complex<_Tp>(!complex<_Tp>(__power));
  return exp(log(__z) * complex<_Tp>(__power));
}
#undef __JK_FUNCTION
}  // namespace __jk_complex

#ifdef pow
using __jk_complex::__jk_pow;
namespace std { using __jk_complex::__jk_pow; }
#else
using __jk_complex::pow;
namespace std { using __jk_complex::pow; }
#endif
#define __JK_ELEMENTARY                                                             \
  using __jk_complex::exp, __jk_complex::log, __jk_complex::sqrt, __jk_complex::sin, \
      __jk_complex::cos;
__JK_ELEMENTARY
namespace std {
__JK_ELEMENTARY
using __jk_complex::real, __jk_complex::imag, __jk_complex::abs, __jk_complex::arg;
using __jk_complex::norm, __jk_complex::conj;
}  // namespace std
#undef __JK_ELEMENTARY
namespace at {
using c10::complex;
}
