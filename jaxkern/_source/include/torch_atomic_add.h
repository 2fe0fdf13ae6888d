// The overloads of atomicAdd that PyTorch's atomics header adds to CUDA's.
#pragma once
#include "jaxkern/torch_atomics.h"

#define __JK_ADD(_Tp) \
  __device__ inline _Tp atomicAdd(_Tp* __p, _Tp __b) { return gpuAtomicAdd<_Tp>(__p, __b); }
__JK_ADD(c10::Half) __JK_ADD(c10::BFloat16) __JK_ADD(bool) __JK_ADD(signed char)
__JK_ADD(unsigned char) __JK_ADD(short) __JK_ADD(long) __JK_ADD(long long)
#undef __JK_ADD
