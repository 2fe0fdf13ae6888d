"""Array kernels, over every state space and width of access."""

import numpy as np

from .base import Out, integers, kernel, normal


@kernel(
    r"""
__global__ void saxpy4(float a, const float4* x, float4* y, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    float4 u = __ldg(x + i), v = y[i];
    y[i] = {a * u.x + v.x, a * u.y + v.y, a * u.z + v.z, a * u.w + v.w};
  }
}""",
    grid=3,
    block=64,
)
def saxpy4(rng):
    x, y = normal(rng, 2, 2000)
    return [2.5, x, Out(np.float32(2.5) * x + y, y), 500]


@kernel(
    r"""
__global__ void transpose(const short* x, short* y, int rows, int columns) {
  __shared__ short tile[16][17];
  int r = blockIdx.y * 16, c = blockIdx.x * 16, i = threadIdx.y, j = threadIdx.x;
  if (r + i < rows && c + j < columns) tile[i][j] = x[(r + i) * columns + c + j];
  __syncthreads();
  if (c + i < columns && r + j < rows) y[(c + i) * rows + r + j] = tile[j][i];
}""",
    threads=(45, 37),
    block=(16, 16),
)
def transpose(rng):
    x = integers(rng, 37, 45, dtype=np.int16)
    return [x, Out(x.T), 37, 45]


@kernel(
    r"""
__global__ void tiled_matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int i = threadIdx.y, j = threadIdx.x, row = blockIdx.y * 16 + i, column = blockIdx.x * 16 + j;
  float sum = 0;
  for (int k = 0; k < n; k += 16) {
    left[i][j] = a[row * n + k + j];
    right[i][j] = b[(k + i) * n + column];
    __syncthreads();
    for (int m = 0; m < 16; ++m) sum = fmaf(left[i][m], right[m][j], sum);
    __syncthreads();
  }
  c[row * n + column] = sum;
}""",
    grid=(3, 3),
    block=(16, 16),
    tolerance=1e-5,
)
def tiled_matmul(rng):
    a, b = normal(rng, 2, 48, 48)
    return [a, b, Out(np.float32(np.float64(a) @ b)), 48]


@kernel(
    r"""
__global__ void softmax(const float* x, float* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float top = -3e38f, sum = 0;
  for (int i = threadIdx.x; i < n; i += 32) top = fmaxf(top, x[i]);
  for (int d = 16; d; d /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, d));
  for (int i = threadIdx.x; i < n; i += 32) sum += expf(x[i] - top);
  for (int d = 16; d; d /= 2) sum += __shfl_xor_sync(~0u, sum, d);
  for (int i = threadIdx.x; i < n; i += 32) y[i] = expf(x[i] - top) / sum;
}""",
    grid=5,
    block=32,
    tolerance=1e-6,
    approximate=True,
)
def softmax(rng):
    x = 3 * normal(rng, 5, 101)
    e = np.exp(np.float64(x))
    return [x, Out(np.float32(e / e.sum(1, keepdims=True))), 101]


@kernel(
    r"""
__device__ float block_sum(float v, float* partial) {
  for (int d = 16; d; d /= 2) v += __shfl_down_sync(~0u, v, d);
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = v;
  __syncthreads();
  return partial[0] + partial[1] + partial[2];
}
__global__ void __launch_bounds__(96) layer_norm(const float* __restrict__ x,
                                                 const float* __restrict__ gain, float* y) {
  __shared__ float partial[3];
  int i = blockIdx.x * 96 + threadIdx.x;
  float centred = x[i] - block_sum(x[i], partial) / 96;
  y[i] = gain[threadIdx.x] * centred * rsqrtf(block_sum(centred * centred, partial) / 96 + 1e-5f);
}""",
    grid=4,
    block=96,
    tolerance=1e-5,
    approximate=True,
)
def layer_norm(rng):
    x, gain = normal(rng, 4, 96), normal(rng, 96)
    centred = x - x.mean(1, np.float64, keepdims=True)
    return [x, gain, Out(np.float32(gain * centred / np.sqrt(centred.var(1)[:, None] + 1e-5)))]


@kernel(
    r"""
__global__ void laplacian(const int* u, int* v, int nx, int ny, int nz) {
  int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y,
      z = blockIdx.z * blockDim.z + threadIdx.z;
  if (x >= nx || y >= ny || z >= nz) return;
  auto at = [=](int i, int j, int k) {
    return u[((z + k + nz) % nz * ny + (y + j + ny) % ny) * nx + (x + i + nx) % nx];
  };
  v[(z * ny + y) * nx + x] = at(1, 0, 0) + at(-1, 0, 0) + at(0, 1, 0) + at(0, -1, 0) +
                             at(0, 0, 1) + at(0, 0, -1) - 6 * at(0, 0, 0);
}""",
    threads=(11, 7, 5),
    block=(4, 3, 2),
)
def laplacian(rng):
    u = integers(rng, 5, 7, 11)
    v = sum(np.roll(u, step, axis) for step in (1, -1) for axis in range(3)) - 6 * u
    return [u, Out(v), 11, 7, 5]


@kernel(
    r"""
__constant__ int taps[5] = {1, -4, 6, -3, 2};
__device__ const short offsets[4] = {10, -20, 30, -40};
__device__ const short* const chosen[2] = {offsets, offsets + 2};
__global__ void tables(const int* x, int* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
  if (i >= n) return;
  #pragma unroll 1
  for (int k = 0; k < 5; ++k) sum += taps[k] * x[i + k];
  y[i] = sum + chosen[x[i] & 1][i % 2];
}""",
    threads=300,
)
def tables(rng):
    x = integers(rng, 304)
    offsets = np.int32([10, -20, 30, -40])[2 * (x[:300] & 1) + np.arange(300) % 2]
    return [x, Out(np.correlate(x, np.int32([1, -4, 6, -3, 2])) + offsets), 300]


@kernel(
    r"""
__global__ void insertion_sort(const float* x, float* y, int n) {
  float own[24];
  for (int i = 0; i < n; ++i) {
    float v = x[threadIdx.x * n + i];
    int j = i;
    for (; j && own[j - 1] > v; --j) own[j] = own[j - 1];
    own[j] = v;
  }
  for (int i = 0; i < n; ++i) y[threadIdx.x * n + i] = own[i];
}""",
    grid=1,
    block=50,
)
def insertion_sort(rng):
    x = normal(rng, 50, 21)
    return [x, Out(np.sort(x)), 21]


@kernel(
    r"""
__global__ void reverse_rows(const double2* x, double2* y) {
  extern __shared__ double2 row[];
  __shared__ char marks[7];
  if (threadIdx.x < 7) marks[threadIdx.x] = threadIdx.x;
  for (int i = threadIdx.x; i < 3500; i += blockDim.x) row[i] = x[blockIdx.y * 3500 + i];
  __syncthreads();
  for (int i = threadIdx.x; i < 3500; i += blockDim.x)
    y[blockIdx.y * 3500 + i] = {row[3499 - i].x, row[3499 - i].y + marks[i % 7]};
}""",
    grid=(1, 2),
    block=1024,
    shared=56000,
)
def reverse_rows(rng):
    x = normal(rng, 2, 3500, 2, dtype=np.float64)
    return [x, Out(x[:, ::-1] + np.arange(3500)[:, None] % 7 * [0, 1])]


@kernel(
    r"""
__global__ void search_sorted(const long long* sorted, int n, const long long* keys, unsigned* y) {
  int low = 0, high = n, i = blockIdx.z * blockDim.x + threadIdx.x;
  while (low < high) {
    int middle = (low + high) / 2;
    if (sorted[middle] < keys[i]) low = middle + 1; else high = middle;
  }
  y[i] = low;
}""",
    grid=(1, 1, 3),
    block=70,
)
def search_sorted(rng):
    table, keys = (rng.integers(-(2**62), 2**62, n) for n in (333, 210))
    table.sort()
    return [table, 333, keys, Out(np.uint32(np.searchsorted(table, keys)))]


@kernel(
    r"""
__global__ void sparse_product(const int* starts, const unsigned char* columns,
                               const signed char* values, const int* x, int* y) {
  int row = threadIdx.x / 8, sum = 0;
  for (int k = starts[row] + threadIdx.x % 8; k < starts[row + 1]; k += 8)
    sum += values[k] * x[columns[k]];
  for (int d = 4; d; d /= 2) sum += __shfl_down_sync(~0u, sum, d, 8);
  if (threadIdx.x % 8 == 0) y[row] = sum;
}""",
    grid=1,
    block=160,
)
def sparse_product(rng):
    starts = np.sort(integers(rng, 21, low=0, high=401))
    columns, values = integers(rng, 401, dtype=np.uint8), integers(rng, 401, dtype=np.int8)
    x = integers(rng, 256)
    totals = np.cumsum(np.append(np.int64(0), values * x[columns]))
    return [starts, columns, values, x, Out(np.int32(np.diff(totals[starts])))]


@kernel(
    r"""
__global__ void wide_if_aligned(const float* x, float* y, int n) {
  bool wide = (size_t(x) | size_t(y)) % 16 == 0;
  int done = wide ? n / 4 * 4 : 0;
  for (int i = 4 * threadIdx.x; i < done; i += 4 * blockDim.x) {
    float4 v = *reinterpret_cast<const float4*>(x + i);
    *reinterpret_cast<float4*>(y + i) = {v.w, v.z, v.y, v.x};
  }
  for (int i = done + threadIdx.x; i < n; i += blockDim.x) y[i] = -x[i];
}""",
    grid=1,
    block=32,
)
def wide_if_aligned(rng):
    x = normal(rng, 1001)
    return [x, Out(np.append(x[:1000].reshape(-1, 4)[:, ::-1], -x[1000:])), 1001]
