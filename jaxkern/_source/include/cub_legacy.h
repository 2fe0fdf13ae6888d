// The functors and warp helpers that CUB had before its third version.
#pragma once
#include <cub/version.cuh>
#if CUB_VERSION >= 300000
#include <cub/util_namespace.cuh>
#include <cuda/functional>
#include <cuda/std/functional>

CUB_NAMESPACE_BEGIN
using Sum = ::cuda::std::plus<>;
using Difference = ::cuda::std::minus<>;
using Equality = ::cuda::std::equal_to<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;

__device__ inline unsigned LaneId() {
  unsigned __lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(__lane));
  return __lane;
}
__device__ inline void CTA_SYNC() { __syncthreads(); }
__device__ inline void WARP_SYNC(unsigned __mask) { __syncwarp(__mask); }
CUB_NAMESPACE_END
#endif
