// Asks about a kernel's struct parameters what the debug information does not say. It follows
// probe.h and the user's source, so all its names are reserved ones.
#pragma once
namespace __jk {

template <int _Ip, class _Tp, class... _Ts> struct __nth : __nth<_Ip - 1, _Ts...> {};
template <class _Tp, class... _Ts> struct __nth<0, _Tp, _Ts...> {
  using __result = _Tp;
};
// Its `__result` is the type of a kernel's parameter.
template <int _Ip, class... _Ts> __device__ __nth<_Ip, _Ts...> __parameter(void (*)(_Ts...));

struct __place {
  void* __address;
};

}  // namespace __jk

__device__ inline void* operator new(size_t, __jk::__place __at) { return __at.__address; }

namespace __jk {

// Never run: the optimiser folds `_Tp{}`, and each of its words is then a constant in the PTX.
// Unless it is static, the constants that it copies from are weak, and are not folded.
template <class _Tp> static __global__ void __initial() {
  constexpr int __count = (sizeof(_Tp) + 3) / 4;
  alignas(_Tp) alignas(4) unsigned char __bytes[4 * __count] = {};
  ::new (__place{__bytes}) _Tp{};
#pragma unroll
  for (int __i = 0; __i < __count; ++__i) {
    unsigned __word;
    memcpy(&__word, __bytes + 4 * __i, 4);
    asm volatile("// __jk_word %0" ::"r"(__word));
  }
}

}  // namespace __jk
