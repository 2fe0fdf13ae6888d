// Stands in for the commonest part of <type_traits>. CUDA's whole one takes a second to compile.
#pragma once
namespace std {

template <class _Tp, _Tp _Value> struct integral_constant {
  using value_type = _Tp;
  using type = integral_constant;
  static constexpr _Tp value = _Value;
  __host__ __device__ constexpr operator _Tp() const noexcept { return _Value; }
  __host__ __device__ constexpr _Tp operator()() const noexcept { return _Value; }
};
template <bool _Value> using bool_constant = integral_constant<bool, _Value>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;
template <class...> using void_t = void;
template <class _Tp> __host__ __device__ _Tp&& declval() noexcept;

template <class _Tp> struct __is {
  using type = _Tp;
};
template <bool, class _Tp = void> struct enable_if {};
template <class _Tp> struct enable_if<true, _Tp> : __is<_Tp> {};
template <bool _If, class _Tp = void> using enable_if_t = typename enable_if<_If, _Tp>::type;
template <bool, class _Then, class _Else> struct conditional : __is<_Else> {};
template <class _Then, class _Else> struct conditional<true, _Then, _Else> : __is<_Then> {};
template <bool _If, class _Then, class _Else>
using conditional_t = typename conditional<_If, _Then, _Else>::type;

template <class _Tp, class _Up> struct is_same : false_type {};
template <class _Tp> struct is_same<_Tp, _Tp> : true_type {};
template <class _Tp, class _Up> inline constexpr bool is_same_v = is_same<_Tp, _Up>::value;

#define __JK_REMOVE(__name, _Pattern)                                \
  template <class _Tp> struct __name : __is<_Tp> {};                 \
  template <class _Tp> struct __name<_Pattern> : __is<_Tp> {};       \
  template <class _Tp> using __name##_t = typename __name<_Tp>::type;
__JK_REMOVE(remove_const, const _Tp)
__JK_REMOVE(remove_volatile, volatile _Tp)
#undef __JK_REMOVE
template <class _Tp> struct remove_cv : remove_const<remove_volatile_t<_Tp>> {};
template <class _Tp> using remove_cv_t = typename remove_cv<_Tp>::type;

template <class _Tp, class... _Ts>
using __is_one_of = bool_constant<(is_same<remove_cv_t<_Tp>, _Ts>::value || ...)>;
template <class _Tp> struct is_floating_point : __is_one_of<_Tp, float, double, long double> {};
template <class _Tp>
struct is_integral
    : __is_one_of<_Tp, bool, char, signed char, unsigned char, wchar_t, char16_t, char32_t, short,
                  unsigned short, int, unsigned, long, unsigned long, long long, unsigned long long,
                  __int128, unsigned __int128> {};
template <class _Tp>
struct is_arithmetic : bool_constant<is_integral<_Tp>::value || is_floating_point<_Tp>::value> {};
template <class _Tp> using __number = conditional_t<is_arithmetic<_Tp>::value, _Tp, unsigned>;
template <class _Tp> struct is_signed : bool_constant<(__number<_Tp>(-1) < __number<_Tp>(1))> {};
template <class _Tp>
struct is_unsigned : bool_constant<is_integral<_Tp>::value && !is_signed<_Tp>::value> {};

#define __JK_VALUE(__name) \
  template <class _Tp> inline constexpr bool __name##_v = __name<_Tp>::value;
__JK_VALUE(is_floating_point) __JK_VALUE(is_integral) __JK_VALUE(is_arithmetic)
__JK_VALUE(is_signed) __JK_VALUE(is_unsigned)
#undef __JK_VALUE

}  // namespace std
