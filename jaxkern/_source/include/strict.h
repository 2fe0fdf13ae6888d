// A number that converts to nothing by itself. Whether a template compiles for `Strict<int>` and for
// `Strict<float>` tells whether it needs a float type. The code is never run.
//
// It precedes the user's source, after `_Real`: int or float. Names start with an underscore to stay
// clear of the user's macros.
namespace __jk_strict {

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

// `_S` follows C++'s promotions. Nothing turns a float into a `Strict<int>`.
template <class _S>
struct Strict {
  _S _value = 0;

  Strict() = default;
  template <class _T,
            typename _When<_is_integer<_T> || (_is_float<_T> && _is_float<_S>)>::_Type = 0>
  __device__ constexpr Strict(_T) {}
  // Only towards `_Real`, so that `c ? x : 0.5 * x` has one type.
  template <class _T, typename _When<_same<_S, _Real> && _is_float<_T> == _is_float<_S>>::_Type = 0>
  __device__ constexpr Strict(const Strict<_T>&) {}
  template <class _T, typename _When<_is_float<_S> || !_is_float<_T>>::_Type = 0>
  __device__ constexpr Strict& operator=(const Strict<_T>&) {
    return *this;
  }
  template <class _T, typename _When<_is_integer<_T>>::_Type = 0>
  __device__ constexpr explicit operator _T() const {
    return _T(_value);
  }

  __device__ constexpr Strict& operator++() { return *this; }
  __device__ constexpr Strict& operator--() { return *this; }
  __device__ constexpr Strict operator++(int) { return *this; }
  __device__ constexpr Strict operator--(int) { return *this; }
  __device__ constexpr Strict operator+() const { return *this; }
  __device__ constexpr Strict operator-() const { return *this; }
  __device__ constexpr bool operator!() const { return !_value; }
};

template <class>
constexpr bool _is_strict = false;
template <class _S>
constexpr bool _is_strict<Strict<_S>> = true;

// Holds if all are numbers and one at least is strict.
template <class... _Ts>
using _IfStrict =
    typename _When<(_is_strict<_Ts> || ...) &&
                   ((_is_strict<_Ts> || _is_float<_Ts> || _is_integer<_Ts>) && ...)>::_Type;

template <class _T>
__device__ _T _value_of(_T);
template <class _S>
__device__ _S _value_of(Strict<_S>);
template <class... _Ts>
using _Promoted = Strict<decltype((_value_of(_Ts()) + ...))>;

#define __JK_ARITHMETIC(_op, _assign)                                        \
  template <class _A, class _B, _IfStrict<_A, _B> = 0>                       \
  __device__ constexpr _Promoted<_A, _B> operator _op(_A, _B) {              \
    return {};                                                               \
  }                                                                          \
  template <class _S, class _B, _IfStrict<Strict<_S>, _B> = 0>               \
  __device__ constexpr Strict<_S>& operator _assign(Strict<_S>& _a, _B _b) { \
    return _a = _a _op _b;                                                   \
  }
__JK_ARITHMETIC(+, +=)
__JK_ARITHMETIC(-, -=)
__JK_ARITHMETIC(*, *=)
__JK_ARITHMETIC(/, /=)

#define __JK_COMPARISON(_op)                           \
  template <class _A, class _B, _IfStrict<_A, _B> = 0> \
  __device__ constexpr bool operator _op(_A, _B) {     \
    return false;                                      \
  }
__JK_COMPARISON(==)
__JK_COMPARISON(!=)
__JK_COMPARISON(<)
__JK_COMPARISON(<=)
__JK_COMPARISON(>)
__JK_COMPARISON(>=)

}  // namespace __jk_strict

// One of CUDA's math functions, as `sin`, `std::sin` and `cuda::std::sin`. It takes any arguments,
// so that a function of the user's own with the same name is chosen first. The parentheses keep the
// macro `pow` from renaming it.
#define __JK_FUNCTION(_name, _needs_float, ...)                                                \
  namespace __jk_math {                                                                        \
  using namespace __jk_strict;                                                                 \
  template <class... _Ts, typename _When<(_is_strict<_Ts> || ...)>::_Type = 0>                 \
  __device__ __VA_ARGS__ (_name)(_Ts...) {                                                     \
    static_assert(!_needs_float || _is_float<_Real> || !sizeof...(_Ts), "it needs a float T"); \
    return {};                                                                                 \
  }                                                                                            \
  }                                                                                            \
  using __jk_math::_name;                                                                      \
  namespace std {                                                                              \
  using ::__jk_math::_name;                                                                    \
  }                                                                                            \
  namespace cuda::std {                                                                        \
  using ::__jk_math::_name;                                                                    \
  }
