// Gives std::complex, which is CUDA's, its functions under their usual names.
#pragma once
#include <cuda/std/complex>
// Being less specialised than CUDA's own, these lose to it where lookup finds both.
#define __JK_FORWARD(__f)                                                        \
  template <template <class> class _Complex, class _Tp, class... _Rest>          \
  __device__ auto __f(const _Complex<_Tp>& __z, const _Rest&... __rest)          \
      -> decltype(::cuda::std::__f(__z, __rest...)) {                            \
    return ::cuda::std::__f(__z, __rest...);                                     \
  }
namespace std {
__JK_FORWARD(abs) __JK_FORWARD(exp) __JK_FORWARD(log) __JK_FORWARD(log10) __JK_FORWARD(pow)
__JK_FORWARD(sqrt) __JK_FORWARD(sin) __JK_FORWARD(cos) __JK_FORWARD(tan) __JK_FORWARD(sinh)
__JK_FORWARD(cosh) __JK_FORWARD(tanh) __JK_FORWARD(asin) __JK_FORWARD(acos) __JK_FORWARD(atan)
__JK_FORWARD(asinh) __JK_FORWARD(acosh) __JK_FORWARD(atanh)
}  // namespace std
#undef __JK_FORWARD
