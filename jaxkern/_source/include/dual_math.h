// CUDA's math functions for dual numbers: `sin`, `sinf`, `std::sin` and `cuda::std::sin` alike.
//
// The functions live apart from the type, and take an empty trailing pack, so that a function of
// the user's own with the same name is chosen first. In a rule, `_x`, `_y` and `_z` are the values
// of
// `_a`, `_b` and `_c`, and `_r` is the result, of type `_R`.
namespace __jk_math {
using namespace __jk_dual;

constexpr double _pi = 3.141592653589793, _ln2 = 0.6931471805599453, _ln10 = 2.302585092994046;
constexpr double _root_pi = 1.772453850905516, _root_2pi = 2.5066282746310002;

// The type that a function computes in: that of its arguments, their float type, or float.
template <class... _Ts>
using _Any = decltype((_value_of(_Ts()) + ...));
template <class... _Ts>
using _Floating = typename _When<_is_float<_Real> || !sizeof...(_Ts), _Any<float, _Ts...>>::_Type;
template <class... _Ts>
using _Single = typename _When<_is_float<_Floating<_Ts...>>, float>::_Type;

template <class _R>
__device__ _R _digamma(_R _x) {
  _R _sum = 0;
  if (_x < 0) _sum = -_R(_pi) * ::cospi(_x) / ::sinpi(_x), _x = 1 - _x;
  for (; _x < 10; _x += 1) _sum -= 1 / _x;
  const _R _bernoulli[] = {_R(1. / 12),  _R(-691. / 32760), _R(1. / 132), _R(-1. / 240),
                           _R(1. / 252), _R(-1. / 120),     _R(1. / 12)};
  _R _series = 0;
  for (_R _coefficient : _bernoulli) _series = (_series + _coefficient) / (_x * _x);
  return _sum + ::log(_x) - 1 / (2 * _x) - _series;
}

template <class _R>
struct _Turn {
  _R _sine, _cosine;
};
template <class _R>
__device__ _Turn<_R> _sine_cosine(_R _x) {
  _Turn<_R> _r;
  ::sincos(_x, &_r._sine, &_r._cosine);
  return _r;
}

// Far out, 2 x erfcx(x) - 2 / sqrt(pi) cancels, and its asymptotic series takes over.
template <class _R>
__device__ _R _erfcx_slope(_R _x, _R _r) {
  if (!(_x > 7)) return 2 * _x * _r - _R(2 / _root_pi);
  _R _series = 0;
  for (int _k = 24; _k > 0; --_k) _series = -(2 * _k - 1) / (2 * _x * _x) * (1 + _series);
  return _R(2 / _root_pi) * _series;
}

// The slope of a function that picks `_mine` or `_other`. A tie is shared, as in JAX.
template <class _R, class _T>
__device__ auto _picked(_R _r, _R _mine, _R _other, const _T& _a) {
  return _times(_R(_r == _other ? 0.5 : 1), _a, _r == _mine || _r != _r);
}

}  // namespace __jk_math

#define __JK_EXPORT(_name)  \
  using __jk_math::_name;   \
  namespace std {           \
  using ::__jk_math::_name; \
  }                         \
  namespace cuda::std {     \
  using ::__jk_math::_name; \
  }

#define __JK_RULE1(_name, _Kind, ...)                  \
  namespace __jk_math {                                \
  template <class _A, class... _None, _IfDual<_A> = 0> \
  __device__ auto _name(_A _a, _None...) {             \
    using _R = _Kind<_A>;                              \
    _R _x = _value_of(_a), _r = ::_name(_x);           \
    return _chain(_r, __VA_ARGS__);                    \
  }                                                    \
  }                                                    \
  __JK_EXPORT(_name)
#define __JK_RULE2(_name, _Kind, ...)                                \
  namespace __jk_math {                                              \
  template <class _A, class _B, class... _None, _IfDual<_A, _B> = 0> \
  __device__ auto _name(_A _a, _B _b, _None...) {                    \
    using _R = _Kind<_A, _B>;                                        \
    _R _x = _value_of(_a), _y = _value_of(_b), _r = ::_name(_x, _y); \
    return _chain(_r, __VA_ARGS__);                                  \
  }                                                                  \
  }                                                                  \
  __JK_EXPORT(_name)
#define __JK_RULE3(_name, _Kind, ...)                                              \
  namespace __jk_math {                                                            \
  template <class _A, class _B, class _C, class... _None, _IfDual<_A, _B, _C> = 0> \
  __device__ auto _name(_A _a, _B _b, _C _c, _None...) {                           \
    using _R = _Kind<_A, _B, _C>;                                                  \
    _R _x = _value_of(_a), _y = _value_of(_b), _z = _value_of(_c);                 \
    _R _r = ::_name(_x, _y, _z);                                                   \
    return _chain(_r, __VA_ARGS__);                                                \
  }                                                                                \
  }                                                                                \
  __JK_EXPORT(_name)

// A function and its twin with the suffix f.
#define __JK_BOTH(_rule, _name, ...) \
  _rule(_name, _Floating, __VA_ARGS__) _rule(_name##f, _Single, __VA_ARGS__)
#define __JK_SLOPE(_name, _slope) __JK_BOTH(__JK_RULE1, _name, _times(_R(_slope), _a))
#define __JK_INTRINSIC(_name, _slope) __JK_RULE1(_name, _Single, _times(_R(_slope), _a))

__JK_SLOPE(sqrt, 1 / (2 * _r))
__JK_SLOPE(rsqrt, -_r / (2 * _x))
__JK_SLOPE(cbrt, 1 / (3 * _r * _r))
__JK_SLOPE(rcbrt, -_r / (3 * _x))
__JK_SLOPE(exp, _r)
__JK_SLOPE(exp2, _r* _R(_ln2))
__JK_SLOPE(exp10, _r* _R(_ln10))
__JK_SLOPE(expm1, ::exp(_x))
__JK_SLOPE(log, 1 / _x)
__JK_SLOPE(log2, _R(1 / _ln2) / _x)
__JK_SLOPE(log10, _R(1 / _ln10) / _x)
__JK_SLOPE(log1p, 1 / (1 + _x))
__JK_SLOPE(tan, 1 + _r * _r)
__JK_SLOPE(sinpi, _R(_pi) * ::cospi(_x))
__JK_SLOPE(cospi, -_R(_pi) * ::sinpi(_x))
__JK_SLOPE(asin, ::rsqrt((1 - _x) * (1 + _x)))
__JK_SLOPE(acos, -::rsqrt((1 - _x) * (1 + _x)))
__JK_SLOPE(atan, 1 / (1 + _x * _x))
__JK_SLOPE(sinh, ::cosh(_x))
__JK_SLOPE(cosh, ::sinh(_x))
__JK_SLOPE(tanh, (1 - _r) * (1 + _r))
__JK_SLOPE(asinh, ::rhypot(_x, _R(1)))
__JK_SLOPE(acosh, ::rsqrt(_x - 1) * ::rsqrt(_x + 1))
__JK_SLOPE(atanh, 1 / ((1 - _x) * (1 + _x)))
__JK_SLOPE(erf, _R(2 / _root_pi) * ::exp(-_x * _x))
__JK_SLOPE(erfc, _R(-2 / _root_pi) * ::exp(-_x * _x))
__JK_SLOPE(erfinv, _R(_root_pi / 2) * ::exp(_r * _r))
__JK_SLOPE(erfcinv, _R(-_root_pi / 2) * ::exp(_r * _r))
__JK_SLOPE(erfcx, _erfcx_slope(_x, _r))
__JK_SLOPE(normcdf, _R(1 / _root_2pi) * ::exp(-_x * _x / 2))
__JK_SLOPE(normcdfinv, _R(_root_2pi) * ::exp(_r * _r / 2))
__JK_SLOPE(lgamma, _digamma(_x))
__JK_SLOPE(tgamma, _r* _digamma(_x))
__JK_SLOPE(j0, -::j1(_x))
__JK_SLOPE(j1, _x == 0 ? _R(0.5) : ::j0(_x) - _r / _x)
__JK_SLOPE(y0, -::y1(_x))
__JK_SLOPE(y1, ::y0(_x) - _r / _x)
__JK_SLOPE(cyl_bessel_i0, ::cyl_bessel_i1(_x))
__JK_SLOPE(cyl_bessel_i1, _x == 0 ? _R(0.5) : ::cyl_bessel_i0(_x) - _r / _x)
__JK_SLOPE(fabs, _x >= 0 ? 1 : -1)
__JK_RULE1(abs, _Any, _times(_x >= 0 ? 1 : -1, _a))

__JK_BOTH(__JK_RULE2, pow, _times(_y* ::pow(_x, _y - 1), _a, _y != 0),
          _times(_r* ::log(_x), _b, _x != 0))
__JK_BOTH(__JK_RULE2, atan2, _times(_y* ::rhypot(_x, _y) * ::rhypot(_x, _y), _a),
          _times(-_x* ::rhypot(_x, _y) * ::rhypot(_x, _y), _b))
__JK_BOTH(__JK_RULE2, hypot, _times(_x / _r, _a, _r != 0), _times(_y / _r, _b, _r != 0))
__JK_BOTH(__JK_RULE2, rhypot, _times(-_x * _r * _r * _r, _a), _times(-_y * _r * _r * _r, _b))
__JK_BOTH(__JK_RULE2, fmod, _times(1, _a), _times(::rint((_r - _x) / _y), _b))
__JK_BOTH(__JK_RULE2, remainder, _times(1, _a), _times(::rint((_r - _x) / _y), _b))
__JK_BOTH(__JK_RULE2, copysign, _times(::signbit(_x) == ::signbit(_r) ? 1 : -1, _a))
__JK_BOTH(__JK_RULE2, nextafter, _times(1, _a))
__JK_BOTH(__JK_RULE2, fdim, _times(1, _a, _x > _y), _times(-1, _b, _x > _y))
__JK_BOTH(__JK_RULE2, fmin, _picked(_r, _x, _y, _a), _picked(_r, _y, _x, _b))
__JK_BOTH(__JK_RULE2, fmax, _picked(_r, _x, _y, _a), _picked(_r, _y, _x, _b))
__JK_RULE2(min, _Any, _picked(_r, _x, _y, _a), _picked(_r, _y, _x, _b))
__JK_RULE2(max, _Any, _picked(_r, _x, _y, _a), _picked(_r, _y, _x, _b))
__JK_BOTH(__JK_RULE3, fma, _times(_y, _a), _times(_x, _b), _times(1, _c))
__JK_BOTH(__JK_RULE3, norm3d, _times(_x / _r, _a, _r != 0), _times(_y / _r, _b, _r != 0),
          _times(_z / _r, _c, _r != 0))
__JK_BOTH(__JK_RULE3, rnorm3d, _times(-_x * _r * _r * _r, _a), _times(-_y * _r * _r * _r, _b),
          _times(-_z * _r * _r * _r, _c))

// An approximate function has an approximate slope, since an exact division would cost far more.
__JK_INTRINSIC(__expf, _r)
__JK_INTRINSIC(__exp10f, _r* _R(_ln10))
__JK_INTRINSIC(__logf, ::__fdividef(1, _x))
__JK_INTRINSIC(__log2f, ::__fdividef(_R(1 / _ln2), _x))
__JK_INTRINSIC(__log10f, ::__fdividef(_R(1 / _ln10), _x))
__JK_INTRINSIC(__sinf, ::__cosf(_x))
__JK_INTRINSIC(__cosf, -::__sinf(_x))
__JK_INTRINSIC(__tanf, 1 + _r * _r)
__JK_INTRINSIC(__tanhf, (1 - _r) * (1 + _r))
__JK_INTRINSIC(__frcp_rn, -_r* _r)
__JK_INTRINSIC(__fsqrt_rn, 1 / (2 * _r))
__JK_INTRINSIC(__frsqrt_rn, -_r / (2 * _x))
__JK_RULE1(__saturatef, _Single, _times(_x == 0 || _x == 1 ? 0.5f : 1, _a, _r == _x))
__JK_RULE2(__powf, _Single, _times(_y == 1 ? 1 : _y * ::__powf(_x, _y - 1), _a, _y != 0),
           _times(_r* ::__logf(_x), _b, _x != 0))
__JK_RULE2(__fadd_rn, _Single, _times(1, _a), _times(1, _b))
__JK_RULE2(__fsub_rn, _Single, _times(1, _a), _times(-1, _b))
__JK_RULE2(__fmul_rn, _Single, _times(_y, _a), _times(_x, _b))
__JK_RULE2(__fdiv_rn, _Single, _times(1 / _y, _a), _times(-_r / _y, _b, 1 / _y != 0))
__JK_RULE2(__fdividef, _Single, _times(::__fdividef(1, _y), _a),
           _times(-_r* ::__fdividef(1, _y), _b, ::__fdividef(1, _y) != 0))
__JK_RULE2(fdividef, _Single, _times(1 / _y, _a), _times(-_r / _y, _b, 1 / _y != 0))
__JK_RULE3(__fmaf_rn, _Single, _times(_y, _a), _times(_x, _b), _times(1, _c))

// Functions with integer or pointer parameters, or with a result that is no float.
#define __JK_OTHER(_name, _Kind, _parameters, ...) \
  namespace __jk_math {                            \
  template <class _S>                              \
  __device__ auto _name _parameters {              \
    using _R = _Kind<_S>;                          \
    [[maybe_unused]] _R _x = _a._value;            \
    __VA_ARGS__;                                   \
  }                                                \
  }                                                \
  __JK_EXPORT(_name)
#define __JK_QUERY(_name) __JK_OTHER(_name, _Floating, (Dual<_S> _a), return ::_name(_x))
#define __JK_TWINS(_name, _parameters, ...)              \
  __JK_OTHER(_name, _Floating, _parameters, __VA_ARGS__) \
  __JK_OTHER(_name##f, _Single, _parameters, __VA_ARGS__)
// It is constant between its steps, so its result is a plain number, which an int can take.
#define __JK_STEPS(_name) __JK_TWINS(_name, (Dual<_S> _a), return ::_name(_x))
#define __JK_SINCOS(_name, _Kind, _factor)                                                       \
  __JK_OTHER(_name, _Kind, (Dual<_S> _a, Dual<_Real> * _sine, Dual<_Real> * _cosine), _R _s, _c; \
             ::_name(_x, &_s, &_c); *_sine = _chain(_s, _times(_R(_factor) * _c, _a));           \
             *_cosine = _chain(_c, _times(-_R(_factor) * _s, _a)))

// A sine and its slope share the reduction of their argument.
__JK_TWINS(sin, (Dual<_S> _a), auto _r = _sine_cosine(_x);
           return _chain(_r._sine, _times(_r._cosine, _a)))
__JK_TWINS(cos, (Dual<_S> _a), auto _r = _sine_cosine(_x);
           return _chain(_r._cosine, _times(-_r._sine, _a)))
__JK_QUERY(isnan)
__JK_QUERY(isinf)
__JK_QUERY(isfinite)
__JK_QUERY(signbit)
__JK_QUERY(__float2int_rn)
__JK_QUERY(__float2int_rz)
__JK_QUERY(__float2int_rd)
__JK_QUERY(__float2int_ru)
__JK_STEPS(floor)
__JK_STEPS(ceil)
__JK_STEPS(trunc)
__JK_STEPS(round)
__JK_STEPS(rint)
__JK_STEPS(nearbyint)
__JK_STEPS(logb)
__JK_STEPS(ilogb)
__JK_STEPS(lrint)
__JK_STEPS(llrint)
__JK_STEPS(lround)
__JK_STEPS(llround)
__JK_TWINS(ldexp, (Dual<_S> _a, int _n),
           return _chain(::ldexp(_x, _n), _times(::ldexp(_R(1), _n), _a)))
__JK_TWINS(scalbn, (Dual<_S> _a, int _n), return ldexp(_chain(_x, _times(1, _a)), _n))
__JK_TWINS(frexp, (Dual<_S> _a, int* _n), _R _r = ::frexp(_x, _n);
           return _chain(_r, _times(::ldexp(_R(1), -*_n), _a)))
__JK_TWINS(modf, (Dual<_S> _a, Dual<_Real>* _whole), _R _w, _r = ::modf(_x, &_w); *_whole = _w;
           return _chain(_r, _times(1, _a)))
__JK_TWINS(jn, (int _n, Dual<_S> _a),
           return _chain(::jn(_n, _x),
                         _times(_n ? (::jn(_n - 1, _x) - ::jn(_n + 1, _x)) / 2 : -::j1(_x), _a)))
__JK_TWINS(yn, (int _n, Dual<_S> _a),
           return _chain(::yn(_n, _x), _times(::yn(_n, _x) * _n / _x - ::yn(_n + 1, _x), _a)))
__JK_SINCOS(sincos, _Floating, 1)
__JK_SINCOS(sincosf, _Single, 1)
__JK_SINCOS(__sincosf, _Single, 1)
__JK_SINCOS(sincospi, _Floating, _pi)
__JK_SINCOS(sincospif, _Single, _pi)

#define __JK_OF_FOUR(_name, _outer, _inner)                                      \
  namespace __jk_math {                                                          \
  template <class _A, class _B, class _C, class _D, _IfDual<_A, _B, _C, _D> = 0> \
  __device__ auto _name(_A _a, _B _b, _C _c, _D _d) {                            \
    return _outer(_inner(Dual<_Real>(_a), _b), _inner(Dual<_Real>(_c), _d));     \
  }                                                                              \
  }                                                                              \
  __JK_EXPORT(_name)
__JK_OF_FOUR(norm4d, hypot, hypot)
__JK_OF_FOUR(norm4df, hypotf, hypotf)
__JK_OF_FOUR(rnorm4d, rhypot, hypot)
__JK_OF_FOUR(rnorm4df, rhypotf, hypotf)

namespace std {
template <class _A, class _B, class _C, __jk_dual::_IfDual<_A, _B, _C> = 0>
__device__ auto lerp(_A _a, _B _b, _C _t) {
  return _a + _t * (_b - _a);
}
}  // namespace std
