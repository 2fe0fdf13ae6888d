// Stands in for PyTorch's atomics, which cover the types that CUDA's leave out.
#pragma once
#include "jaxkern/torch_complex.h"
#include "jaxkern/torch_half.h"

namespace __jk {

template <class _Tp> struct __same {
  using __type = _Tp;
};

// Replaces *__p by __f(*__p), through the aligned word that holds it, and returns the old value.
template <class _Tp, class _Fn> __device__ _Tp __update(_Tp* __p, _Fn __f) {
  auto __loop = [&](auto __zero) {
    using _Word = decltype(__zero);
    const size_t __offset = reinterpret_cast<size_t>(__p) % sizeof(_Word);
    _Word* __word = reinterpret_cast<_Word*>(reinterpret_cast<char*>(__p) - __offset);
    const _Word __mask = _Word(~__zero) >> 8 * (sizeof(_Word) - sizeof(_Tp)) << 8 * __offset;
    for (_Word __old = atomicCAS(__word, __zero, __zero);;) {
      _Tp __value;
      _Word __bits = __old >> 8 * __offset;
      memcpy(&__value, &__bits, sizeof(_Tp));
      const _Tp __new = __f(__value);
      memcpy(&__bits, &__new, sizeof(_Tp));
      __bits = (__old & ~__mask) | (__bits << 8 * __offset & __mask);
      const _Word __seen = atomicCAS(__word, __old, __bits);
      if (__seen == __old) return __value;
      __old = __seen;
    }
  };
  if constexpr (sizeof(_Tp) == 8) return __loop(0ull);
#if __CUDA_ARCH__ >= 700
  else if constexpr (sizeof(_Tp) == 2) return __loop((unsigned short)0);
#endif
  else return __loop(0u);
}

}  // namespace __jk

#define __JK_ATOMIC(__name, __result)                                                  \
  template <class _Tp>                                                                 \
  __device__ _Tp __name(_Tp* __p, typename __jk::__same<_Tp>::__type __b) {            \
    return __jk::__update(__p, [&](_Tp __a) { return (_Tp)(__result); });               \
  }
__JK_ATOMIC(gpuAtomicAdd, __a + __b)
__JK_ATOMIC(gpuAtomicMul, __a * __b)
__JK_ATOMIC(gpuAtomicMax, __b != __b || __a < __b ? __b : __a)
__JK_ATOMIC(gpuAtomicMin, __b != __b || __b < __a ? __b : __a)
#undef __JK_ATOMIC

// These have the bits of a type that the hardware adds.
#define __JK_ADD(_Tp, _Native)                                                     \
  template <> __device__ inline _Tp gpuAtomicAdd(_Tp* __p, _Tp __b) {              \
    _Native __native;                                                              \
    memcpy(&__native, &__b, sizeof(_Tp));                                          \
    return atomicAdd(reinterpret_cast<_Native*>(__p), __native);                   \
  }
__JK_ADD(float, float) __JK_ADD(double, double) __JK_ADD(int, int) __JK_ADD(unsigned, unsigned)
__JK_ADD(long, unsigned long long) __JK_ADD(long long, unsigned long long)
__JK_ADD(c10::Half, __half) __JK_ADD(c10::BFloat16, __nv_bfloat16)
#undef __JK_ADD

template <class _Tp>
__device__ void gpuAtomicAdd(c10::complex<_Tp>* __p, c10::complex<_Tp> __b) {
  gpuAtomicAdd(&__p->real_, __b.real_);
  gpuAtomicAdd(&__p->imag_, __b.imag_);
}
template <class _Tp>
__device__ void gpuAtomicAddNoReturn(_Tp* __p, typename __jk::__same<_Tp>::__type __b) {
  gpuAtomicAdd(__p, __b);
}
namespace at::native {
template <class _Tp, class _Index>
__device__ void fastAtomicAdd(_Tp* __p, _Index __i, _Index, _Tp __b, bool) {
  gpuAtomicAdd(__p + __i, __b);
}
}  // namespace at::native
