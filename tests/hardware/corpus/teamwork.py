"""Kernels whose threads work together: barriers, warp operations and atomics."""

import numpy as np

from .base import Out, integers, kernel, normal, zeroed


@kernel(
    r"""
__global__ void tree_sum(const double* x, double* y) {
  extern __shared__ double partial[];
  partial[threadIdx.x] = x[blockIdx.x * blockDim.x + threadIdx.x];
  for (int half = blockDim.x / 2; half; half /= 2) {
    if (half >= 32) __syncthreads(); else __syncwarp();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) y[blockIdx.x] = partial[0];
}""",
    grid=3,
    block=256,
    shared=2048,
    tolerance=1e-13,
)
def tree_sum(rng):
    x = normal(rng, 3, 256, dtype=np.float64)
    return [
        x,
        Out(x.sum(1)),
    ]


@kernel(
    r"""
__global__ void sweep_scan(const int* x, int* y) {
  __shared__ int s[256];
  int t = threadIdx.x;
  s[t] = x[t], s[t + 128] = x[t + 128];
  for (int d = 1; d < 256; d *= 2) {
    __syncthreads();
    int i = 2 * d * (t + 1) - 1;
    if (i < 256) s[i] += s[i - d];
  }
  for (int d = 64; d; d /= 2) {
    __syncthreads();
    int i = 2 * d * (t + 1) - 1;
    if (i + d < 256) s[i + d] += s[i];
  }
  __syncthreads();
  y[t] = s[t], y[t + 128] = s[t + 128];
}""",
    grid=1,
    block=128,
)
def sweep_scan(rng):
    x = integers(rng, 256)
    return [x, Out(np.cumsum(x, dtype=np.int32))]


@kernel(
    r"""
__global__ void bitonic_sort(float* x) {
  __shared__ float s[128];
  int i = threadIdx.x;
  s[i] = x[blockIdx.x * 128 + i];
  for (int size = 2; size <= 128; size *= 2)
    for (int d = size / 2; d; d /= 2) {
      __syncthreads();
      int j = i ^ d;
      if (j > i && (s[i] > s[j]) == !(i & size)) { float v = s[i]; s[i] = s[j]; s[j] = v; }
    }
  __syncthreads();
  x[blockIdx.x * 128 + i] = s[i];
}""",
    grid=2,
    block=128,
)
def bitonic_sort(rng):
    x = normal(rng, 2, 128)
    return [Out(np.sort(x), x)]


@kernel(
    r"""
__global__ void warp_scan(const long long* x, long long* y, long long* last) {
  long long v = x[threadIdx.x];
  for (int d = 1; d < 16; d *= 2) {
    long long below = __shfl_up_sync(~0u, v, d, 16);
    if (threadIdx.x % 16 >= d) v += below;
  }
  y[threadIdx.x] = v;
  last[threadIdx.x] = __shfl_sync(~0u, v, 15, 16);
}""",
    grid=1,
    block=96,
)
def warp_scan(rng):
    x = rng.integers(-(2**50), 2**50, (6, 16))
    return [x, Out(x.cumsum(1)), Out(np.repeat(x.sum(1), 16))]


@kernel(
    r"""
__global__ void compact(const int* x, int* kept, int* sums) {
  int i = threadIdx.x, lane = i % 32;
  unsigned mask = __ballot_sync(~0u, x[i] > 0);
  if (x[i] > 0) {
    kept[i - lane + __popc(mask & ((1u << lane) - 1))] = x[i];
    sums[i] = __reduce_add_sync(mask, x[i]) + __all_sync(mask, x[i] > 30);
  } else {
    sums[i] = __reduce_min_sync(~mask, x[i]) + __any_sync(~mask, x[i] > -30);
  }
}""",
    grid=1,
    block=128,
)
def compact(rng):
    x = integers(rng, 4, 32)
    kept = np.int32([np.pad(row[row > 0], (0, sum(row <= 0))) for row in x])
    above = [[row[row > 0].sum() + all(row[row > 0] > 30)] for row in x]
    below = [[row.min() + any(row[row <= 0] > -30)] for row in x]
    return [x, zeroed(kept), Out(np.int32(np.where(x > 0, above, below)))]


@kernel(
    r"""
__global__ void matched_histogram(const int* x, int* counts) {
  int key = x[blockIdx.x * blockDim.x + threadIdx.x];
  unsigned peers = __match_any_sync(~0u, key);
  if (threadIdx.x % 32 == __ffs(peers) - 1) atomicAdd(counts + key, __popc(peers));
}""",
    grid=3,
    block=64,
)
def matched_histogram(rng):
    x = integers(rng, 192, low=0, high=11)
    return [x, zeroed(np.int32(np.bincount(x, minlength=11)))]


@kernel(
    r"""
__global__ void named_barriers(const int* x, int* y) {
  __shared__ int slot[32];
  int lane = threadIdx.x % 32, sum = 0;
  for (int round = 0; round < 5; ++round) {
    if (threadIdx.x < 32) {
      if (round) asm volatile("bar.sync 2, 96;" ::: "memory");
      slot[lane] = x[round * 32 + lane];
      asm volatile("bar.arrive 1, 96;" ::: "memory");
    } else {
      asm volatile("bar.sync 1, 96;" ::: "memory");
      sum += slot[31 - lane] * (threadIdx.x / 32);
      if (round < 4) asm volatile("bar.arrive 2, 96;" ::: "memory");
    }
  }
  if (threadIdx.x >= 32) y[threadIdx.x - 32] = sum;
}""",
    grid=1,
    block=96,
)
def named_barriers(rng):
    x = integers(rng, 5, 32)
    return [x, Out(np.int32(np.outer([1, 2], x.sum(0)[::-1])))]


@kernel(
    r"""
__global__ void block_votes(const int* x, int* y) {
  int v = x[blockIdx.x * blockDim.x + threadIdx.x];
  int count = __syncthreads_count(v > 0), all = __syncthreads_and(v > -990),
      any = __syncthreads_or(v > 990);
  if (threadIdx.x == blockDim.x - 1) y[blockIdx.x] = 4 * count + 2 * !!all + !!any;
}""",
    grid=8,
    block=150,
)
def block_votes(rng):
    x = integers(rng, 8, 150)
    return [x, Out(np.int32(4 * (x > 0).sum(1) + 2 * (x > -990).all(1) + (x > 990).any(1)))]


@kernel(
    r"""
__global__ void shared_histogram(const unsigned char* x, int n, unsigned* counts) {
  __shared__ unsigned own[256];
  own[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += 256 * gridDim.x)
    atomicInc(own + x[i], ~0u);
  __syncthreads();
  atomicAdd(counts + threadIdx.x, own[threadIdx.x]);
}""",
    grid=4,
    block=256,
)
def shared_histogram(rng):
    x = integers(rng, 4999, dtype=np.uint8)
    return [x, x.size, zeroed(np.uint32(np.bincount(x, minlength=256)))]


@kernel(
    r"""
__global__ void atomic_statistics(const int* x, float* sum, double* top, long long* extremes) {
  int v = x[blockIdx.x * blockDim.x + threadIdx.x];
  atomicAdd(sum, float(v));
  auto* bits = reinterpret_cast<unsigned long long*>(top);
  for (unsigned long long seen = 0, old = 1; seen != old && __longlong_as_double(seen) < v;)
    old = seen, seen = atomicCAS(bits, old, __double_as_longlong(double(v)));
  atomicMin(extremes, (long long)v << 32);
  atomicMax(extremes + 1, (long long)v << 32);
  atomicXor(reinterpret_cast<unsigned long long*>(extremes + 2), (long long)v);
}""",
    grid=5,
    block=77,
)
def atomic_statistics(rng):
    x = integers(rng, 385)
    wide = np.int64(x)
    extremes = np.int64([wide.min() << 32, wide.max() << 32, np.bitwise_xor.reduce(wide)])
    return [x, zeroed(np.float32([x.sum()])), zeroed(np.float64([x.max()])), zeroed(extremes)]


@kernel(
    r"""
__global__ void spin_lock(const int* x, int* lock, volatile int* sum) {
  while (atomicCAS(lock, 0, 1)) {}
  __threadfence();
  *sum = *sum + x[blockIdx.x * blockDim.x + threadIdx.x];
  __threadfence();
  atomicExch(lock, 0);
}""",
    grid=3,
    block=40,
)
def spin_lock(rng):
    x = integers(rng, 120)
    return [x, zeroed(np.int32([0])), zeroed(np.int32([x.sum()]))]


@kernel(
    r"""
__global__ void last_block_sums(const int* x, volatile int* partial, unsigned* arrived, int* sum) {
  __shared__ int own;
  __shared__ bool is_last;
  if (threadIdx.x == 0) own = 0;
  __syncthreads();
  atomicAdd_block(&own, x[blockIdx.x * blockDim.x + threadIdx.x]);
  __syncthreads();
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = own;
    __threadfence();
    is_last = atomicInc(arrived, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last && threadIdx.x < gridDim.x) atomicAdd(sum, partial[threadIdx.x]);
}""",
    grid=7,
    block=64,
)
def last_block_sums(rng):
    x = integers(rng, 7, 64)
    return [x, Out(x.sum(1, np.int32)), zeroed(np.uint32([0])), zeroed(np.int32([x.sum()]))]


@kernel(
    r"""
__device__ int warp_sum(unsigned mask, int v) {
  for (int d = 16; d; d /= 2) v += __shfl_down_sync(mask, v, d);
  return v;
}
__global__ void partial_warp_sum(const int* x, int* y) {
  __shared__ int partial[4];
  int v = warp_sum(~0u, x[threadIdx.x]);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  // The lanes outside the mask must read as zero.
  unsigned mask = __ballot_sync(~0u, threadIdx.x < 4);
  if (threadIdx.x < 4) v = warp_sum(mask, partial[threadIdx.x]);
  if (threadIdx.x == 0) *y = v;
}""",
    grid=1,
    block=128,
)
def partial_warp_sum(rng):
    x = integers(rng, 128)
    return [x, Out(np.int32([x.sum()]))]
