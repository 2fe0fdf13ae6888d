// Stands in for std::numeric_limits.
#pragma once
namespace std {

enum float_round_style {
  round_indeterminate = -1, round_toward_zero, round_to_nearest, round_toward_infinity,
  round_toward_neg_infinity
};
enum float_denorm_style { denorm_indeterminate = -1, denorm_absent, denorm_present };

template <class _Tp> struct numeric_limits {
  static constexpr bool is_specialized = false, is_integer = false, is_exact = false;
  static constexpr bool is_signed = false, is_bounded = false, is_iec559 = false;
  static constexpr bool has_infinity = false, has_quiet_NaN = false;
  static constexpr int radix = 0, digits = 0, digits10 = 0;
};
template <class _Tp> struct numeric_limits<const _Tp> : numeric_limits<_Tp> {};
template <class _Tp> struct numeric_limits<volatile _Tp> : numeric_limits<_Tp> {};

template <class _Tp, int _Bits = 8 * sizeof(_Tp)> struct __integer_limits {
  static constexpr bool is_specialized = true, is_integer = true, is_exact = true;
  static constexpr bool is_signed = _Tp(-1) < _Tp(1), is_bounded = true, is_iec559 = false;
  static constexpr bool has_infinity = false, has_quiet_NaN = false;
  static constexpr bool is_modulo = !is_signed;
  static constexpr int min_exponent = 0, max_exponent = 0, max_digits10 = 0;
  static constexpr int radix = 2, digits = _Bits - is_signed, digits10 = digits * 643 / 2136;
  __device__ static constexpr _Tp max() noexcept { return _Tp(~0ull >> (64 - digits)); }
  __device__ static constexpr _Tp min() noexcept { return _Tp(is_signed ? ~0ull << digits : 0); }
  __device__ static constexpr _Tp lowest() noexcept { return min(); }
  __device__ static constexpr _Tp epsilon() noexcept { return 0; }
  __device__ static constexpr _Tp infinity() noexcept { return 0; }
  __device__ static constexpr _Tp quiet_NaN() noexcept { return 0; }
  __device__ static constexpr _Tp denorm_min() noexcept { return 0; }
};

// An IEEE type that has the size of _Bits, with _Digits of them significant.
template <class _Tp, class _Bits, int _Digits> struct __float_limits {
  static constexpr bool is_specialized = true, is_integer = false, is_exact = false;
  static constexpr bool is_signed = true, is_bounded = true, is_iec559 = true;
  static constexpr bool has_infinity = true, has_quiet_NaN = true, has_signaling_NaN = true;
  static constexpr int radix = 2, digits = _Digits, digits10 = (digits - 1) * 643 / 2136;
  static constexpr int max_digits10 = 2 + digits * 643 / 2136;
  static constexpr int max_exponent = 1 << (8 * sizeof(_Bits) - digits - 1);
  static constexpr int min_exponent = 3 - max_exponent;
  static constexpr int max_exponent10 = max_exponent * 643 / 2136;
  static constexpr int min_exponent10 = (min_exponent - 1) * 643 / 2136;
  static constexpr bool is_modulo = false, traps = false, tinyness_before = false;
  static constexpr bool has_denorm_loss = false;
  static constexpr float_denorm_style has_denorm = denorm_present;
  static constexpr float_round_style round_style = round_to_nearest;
  __device__ static constexpr _Tp max() noexcept { return __make(2 * max_exponent - 1, -1); }
  __device__ static constexpr _Tp min() noexcept { return __make(1, 0); }
  __device__ static constexpr _Tp lowest() noexcept { return __make(4 * max_exponent - 1, -1); }
  __device__ static constexpr _Tp epsilon() noexcept { return __make(max_exponent - digits, 0); }
  __device__ static constexpr _Tp infinity() noexcept { return __make(2 * max_exponent - 1, 0); }
  __device__ static constexpr _Tp denorm_min() noexcept { return __make(0, 1); }
  __device__ static constexpr _Tp round_error() noexcept { return __make(max_exponent - 2, 0); }
  __device__ static constexpr _Tp signaling_NaN() noexcept {
    return __make(2 * max_exponent - 1, 1ll << (digits - 3));
  }
  __device__ static constexpr _Tp quiet_NaN() noexcept {
    return __make(2 * max_exponent - 1, 1ll << (digits - 2));
  }

 private:
  __device__ static constexpr _Tp __make(unsigned long long __exponent, long long __fraction) {
    const _Bits __bits = _Bits((__exponent << (digits - 1)) + __fraction);
    if constexpr (__is_class(_Tp)) return _Tp(__bits, _Tp::from_bits());
    else return __builtin_bit_cast(_Tp, __bits);
  }
};

template <> struct numeric_limits<bool> : __integer_limits<unsigned char, 1> {};
template <> struct numeric_limits<char> : __integer_limits<char> {};
template <> struct numeric_limits<signed char> : __integer_limits<signed char> {};
template <> struct numeric_limits<unsigned char> : __integer_limits<unsigned char> {};
template <> struct numeric_limits<short> : __integer_limits<short> {};
template <> struct numeric_limits<unsigned short> : __integer_limits<unsigned short> {};
template <> struct numeric_limits<int> : __integer_limits<int> {};
template <> struct numeric_limits<unsigned> : __integer_limits<unsigned> {};
template <> struct numeric_limits<long> : __integer_limits<long> {};
template <> struct numeric_limits<unsigned long> : __integer_limits<unsigned long> {};
template <> struct numeric_limits<long long> : __integer_limits<long long> {};
template <> struct numeric_limits<unsigned long long> : __integer_limits<unsigned long long> {};
template <> struct numeric_limits<float> : __float_limits<float, unsigned, 24> {};
template <> struct numeric_limits<double> : __float_limits<double, unsigned long long, 53> {};
// Device code computes a long double as a double.
template <> struct numeric_limits<long double> : numeric_limits<double> {};

}  // namespace std
