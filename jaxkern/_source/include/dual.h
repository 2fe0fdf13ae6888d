// Dual numbers, which stand in for a function's float type to give its first derivatives.
//
// It precedes the user's source, after `_Real` and `_count`: the type replaced and the number of
// derivatives. Names start with an underscore to stay clear of the user's macros. A dual number
// converts to no float type, so code that would drop a derivative does not compile.
namespace __jk_dual {

template <bool, class = int>
struct _When {};
template <class _T>
struct _When<true, _T> {
  using _Type = _T;
};
template <class, class>
constexpr bool _same = false;
template <class _T>
constexpr bool _same<_T, _T> = true;
template <class _T, class... _Ts>
constexpr bool _among = (_same<_T, _Ts> || ...);

template <class _T>
constexpr bool _is_float = _among<_T, float, double>;
template <class _T>
constexpr bool _is_integer =
    __is_enum(_T) || _among<_T, bool, char, signed char, unsigned char, short, unsigned short, int,
                            unsigned, long, unsigned long, long long, unsigned long long>;

template <class _S>
struct Dual;
template <class>
constexpr bool _is_dual = false;
template <class _S>
constexpr bool _is_dual<Dual<_S>> = true;

// Holds if all are numbers and one at least is dual.
template <class... _Ts>
using _IfDual =
    typename _When<(_is_dual<_Ts> || ...) &&
                   ((_is_dual<_Ts> || _is_float<_Ts> || _is_integer<_Ts>) && ...)>::_Type;

// `_S` follows C++'s promotions, so that the value and the branches taken are those of the plain
// function. With an integer `_Real`, compiling tells whether a template needs a float type.
template <class _S>
struct Dual {
  _S _value = 0;
  _S _slope[_count] = {};
  // Whether the value depends on each input at all. An infinite factor leaves the others at zero.
  bool _live[_count] = {};

  Dual() = default;

  template <class _T,
            typename _When<_is_integer<_T> || (_is_float<_T> && _is_float<_S>)>::_Type = 0>
  __device__ constexpr Dual(_T _constant) : _value(_S(_constant)) {}

  // Only towards `_Real`, so that `c ? x : 0.5 * x` has one type.
  template <class _T, typename _When<_same<_S, _Real> && _is_float<_T> == _is_float<_S>>::_Type = 0>
  __device__ constexpr Dual(const Dual<_T>& _other) {
    *this = _other;
  }

  template <class _T>
  __device__ constexpr Dual& operator=(const Dual<_T>& _other) {
    static_assert(_is_float<_S> || !_is_float<_T>, "the template needs a float type");
    _value = _S(_other._value);
    for (int _i = 0; _i < _count; ++_i)
      _slope[_i] = _S(_other._slope[_i]), _live[_i] = _other._live[_i];
    return *this;
  }

  // An integer is constant between its steps, so nothing is lost.
  template <class _T, typename _When<_is_integer<_T>>::_Type = 0>
  __device__ constexpr explicit operator _T() const {
    return _T(_value);
  }

  __device__ constexpr Dual& operator++() { return ++_value, *this; }
  __device__ constexpr Dual& operator--() { return --_value, *this; }
  __device__ constexpr Dual operator++(int) {
    Dual _old = *this;
    return ++_value, _old;
  }
  __device__ constexpr Dual operator--(int) {
    Dual _old = *this;
    return --_value, _old;
  }
  __device__ constexpr bool operator!() const { return !_value; }
  __device__ constexpr Dual operator+() const { return *this; }
};

template <class _T>
__device__ constexpr _T _value_of(_T _x) {
  return _x;
}
template <class _S>
__device__ constexpr _S _value_of(const Dual<_S>& _x) {
  return _x._value;
}

// One term of the chain rule. Where it is not `_used`, the result does not depend on `_inner`.
template <class _S, class _T>
struct _Term {
  _S _factor;
  const _T& _inner;
  bool _used;
};

template <class _S, class _T>
__device__ constexpr _Term<_S, _T> _times(_S _factor, const _T& _inner, bool _used = true) {
  return {_factor, _inner, _used};
}

template <class _S, class _F, class _T>
__device__ constexpr void _add(Dual<_S>& _sum, _Term<_F, _T> _term) {
  if constexpr (_is_dual<_T>) {
    for (int _i = 0; _i < _count; ++_i) {
      if (!_term._used || !_term._inner._live[_i]) continue;
      _S _product = _S(_term._factor) * _S(_term._inner._slope[_i]);
      _sum._slope[_i] = _sum._live[_i] ? _sum._slope[_i] + _product : _product;
      _sum._live[_i] = true;
    }
  }
}

template <class _S, class... _Terms>
__device__ constexpr Dual<_S> _chain(_S _value, _Terms... _terms) {
  Dual<_S> _result(_value);
  (_add(_result, _terms), ...);
  return _result;
}

// Input number `_index` of those that are differentiated.
template <class _T>
__device__ constexpr Dual<_Real> _seed(_T _value, int _index) {
  Dual<_Real> _result(_value);
  _result._slope[_index] = 1, _result._live[_index] = true;
  return _result;
}

template <class _S>
__device__ constexpr Dual<_S> operator-(const Dual<_S>& _a) {
  return _chain(_S(-_a._value), _times(-1, _a));
}

#define __JK_ARITHMETIC(_op, _assign, ...)                                \
  template <class _A, class _B, _IfDual<_A, _B> = 0>                      \
  __device__ constexpr auto operator _op(const _A& _a, const _B& _b) {    \
    auto _r = _value_of(_a) _op _value_of(_b);                            \
    [[maybe_unused]] decltype(_r) _x = _value_of(_a), _y = _value_of(_b); \
    return _chain(_r, __VA_ARGS__);                                       \
  }                                                                       \
  template <class _S, class _B, _IfDual<Dual<_S>, _B> = 0>                \
  __device__ constexpr Dual<_S>& operator _assign(Dual<_S>& _a, _B _b) {  \
    return _a = _a _op _b;                                                \
  }
__JK_ARITHMETIC(+, +=, _times(1, _a), _times(1, _b))
__JK_ARITHMETIC(-, -=, _times(1, _a), _times(-1, _b))
__JK_ARITHMETIC(*, *=, _times(_y, _a), _times(_x, _b))
// A denominator that has overflowed, as in 1 / (1 + exp(-x)), leaves a flat zero.
__JK_ARITHMETIC(/, /=, _times(1 / _y, _a), _times(-_r * (1 / _y), _b, 1 / _y != 0))
#undef __JK_ARITHMETIC

#define __JK_COMPARISON(_op)                                           \
  template <class _A, class _B, _IfDual<_A, _B> = 0>                   \
  __device__ constexpr bool operator _op(const _A& _a, const _B& _b) { \
    return _value_of(_a) _op _value_of(_b);                            \
  }
__JK_COMPARISON(==)
__JK_COMPARISON(!=)
__JK_COMPARISON(<)
__JK_COMPARISON(<=)
__JK_COMPARISON(>)
__JK_COMPARISON(>=)
#undef __JK_COMPARISON

}  // namespace __jk_dual
