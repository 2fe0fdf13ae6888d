// Spells out types and constants as the template arguments of a variable, whose mangled name NVRTC
// reports. It follows the user's source, so all its names are reserved ones.
#pragma once
namespace __jk {

template <unsigned long long...> struct __list;
template <class _List> __device__ char __answer;

// Counts its characters if _Words is 1, and otherwise holds them.
template <int _Words> struct __text {
  unsigned long long __words[_Words] = {};
  int __size = 0;
  __device__ constexpr void __put(char __c) {
    if (_Words > 1) __words[__size / 8] |= (__c & 255ull) << __size % 8 * 8;
    ++__size;
  }
  __device__ constexpr void __put(const char* __s) {
    while (*__s) __put(*__s++);
  }
  __device__ constexpr void __number(unsigned long long __n) {
    if (__n > 9) __number(__n / 10);
    __put(char('0' + __n % 10));
  }
};

// Gives "= name]".
template <class _Tp> __device__ constexpr const char* __name() {
  const char* __s = __PRETTY_FUNCTION__;
  while (*__s != '=') ++__s;
  return __s;
}

template <class _Tp, class = void> struct __layout {
  enum : size_t { __size = 0, __align = 1 };
};
template <class _Tp> struct __layout<_Tp, decltype(void(sizeof(_Tp)))> {
  enum : size_t { __size = sizeof(_Tp), __align = alignof(_Tp) };
};

// One line for each layer of a type: c(onst), p(ointer), r(eference), a(rray), then its name.
template <class _Tp> struct __type {
  template <class _Out> __device__ static constexpr void __write(_Out& __out) {
    __out.__put(__is_enum(_Tp) ? 'e' : __is_class(_Tp) || __is_union(_Tp) ? 's' : 'o');
    __out.__number(__layout<_Tp>::__size), __out.__put(' ');
    __out.__number(__layout<_Tp>::__align), __out.__put(' ');
    __out.__put(__name<_Tp>()), __out.__put('\n');
    if constexpr (__is_enum(_Tp)) __type<__underlying_type(_Tp)>::__write(__out);
  }
};
template <char _Tag, class _Tp, unsigned long long _Count = 0> struct __layer {
  template <class _Out> __device__ static constexpr void __write(_Out& __out) {
    __out.__put(_Tag), __out.__number(_Count), __out.__put('\n');
    __type<_Tp>::__write(__out);
  }
};
template <class _Tp> struct __type<const _Tp> : __layer<'c', _Tp> {};
template <class _Tp> struct __type<volatile _Tp> : __type<_Tp> {};
template <class _Tp> struct __type<const volatile _Tp> : __type<const _Tp> {};
template <class _Tp> struct __type<_Tp*> : __layer<'p', _Tp> {};
template <class _Tp> struct __type<_Tp* __restrict__> : __layer<'p', _Tp> {};
template <class _Tp> struct __type<_Tp&> : __layer<'r', _Tp> {};
template <class _Tp> struct __type<_Tp&&> : __layer<'r', _Tp> {};
template <class _Tp, size_t _Np> struct __type<_Tp[_Np]> : __layer<'a', _Tp, _Np> {};
template <class _Tp, size_t _Np> struct __type<const _Tp[_Np]> : __layer<'a', const _Tp, _Np> {};
template <class _Tp, size_t _Np> struct __type<volatile _Tp[_Np]> : __layer<'a', _Tp, _Np> {};

template <class... _Ts> struct __types {
  template <class _Out> __device__ static constexpr void __write(_Out& __out) {
    (__type<_Ts>::__write(__out), ...);
  }
};

// Picks the kernel among the functions of its name, such as CUDA's own `norm`.
template <class... _Ts> __device__ auto __pick(void (*__kernel)(_Ts...)) -> void (*)(_Ts...);

// Which of a kernel's parameters have no constructor and no default initialiser.
template <class... _Ts>
__device__ auto __trivial(void (*)(_Ts...)) -> __list<__is_trivially_constructible(_Ts)...>*;

// The result type of a function, then its parameters.
template <class _Fn> struct __function;
template <class _Fn> struct __function<_Fn*> : __function<_Fn> {};
template <class _Rp, class... _Ts> struct __function<_Rp(_Ts...)> : __types<_Rp, _Ts...> {};
template <class _Rp, class... _Ts>
struct __function<_Rp(_Ts...) noexcept> : __types<_Rp, _Ts...> {};

template <class _What, int _Words> __device__ constexpr __text<_Words> __written() {
  __text<_Words> __out;
  _What::__write(__out);
  return __out;
}

template <int... _Is> struct __indices {};
template <class _Seq, bool _Odd> struct __doubled;
template <int... _Is> struct __doubled<__indices<_Is...>, false> {
  using __result = __indices<_Is..., int(sizeof...(_Is)) + _Is...>;
};
template <int... _Is> struct __doubled<__indices<_Is...>, true> {
  using __result = __indices<_Is..., int(sizeof...(_Is)) + _Is..., 2 * int(sizeof...(_Is))>;
};
template <int _Np> struct __range : __doubled<typename __range<_Np / 2>::__result, _Np % 2 == 1> {};
template <> struct __range<0> {
  using __result = __indices<>;
};

template <class _What, int... _Is> __device__ auto __listed(__indices<_Is...>) {
  constexpr auto __out = __written<_What, sizeof...(_Is)>();
  return (__list<__out.__words[_Is]...>*)nullptr;
}
template <class _What>
using __describe =
    decltype(__listed<_What>(typename __range<__written<_What, 1>().__size / 8 + 2>::__result()));

// The bits of a constant, after a tag: 0 bool, 1 unsigned, 2 signed, 3 floating point.
template <class _Tp> __device__ constexpr unsigned long long __tag(_Tp) {
  if constexpr (__is_enum(_Tp)) return __tag(__underlying_type(_Tp)());
  else if constexpr (__is_class(_Tp)) return __tag(_Tp::value);
  else return _Tp(2) == _Tp(1) ? 0 : _Tp(1) / _Tp(2) != _Tp(0) ? 3 : _Tp(-1) < _Tp(0) ? 2 : 1;
}
template <class _Tp> __device__ constexpr unsigned long long __bits(_Tp __value) {
  static_assert(sizeof(_Tp) <= 8, "the value is wider than 64 bits");
  if constexpr (__tag(_Tp()) == 3) return __builtin_bit_cast(unsigned long long, double(__value));
  else return (unsigned long long)__value;
}

}  // namespace __jk
