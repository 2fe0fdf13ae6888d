"""The CPU interpreter.

All its checks are on. It has one thread, as do the plain C loops, which `cc -O2` compiles. Each
softmax gives a row to a block of 256 threads. The last two rows show that time grows linearly
with the grid, and what XLA's thread pool adds.
"""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import numpy as np

import jaxkern as jk

from .harness import Row, race

NEEDS = "cpu"

LOOPS = r"""
#include <math.h>
void saxpy(const float* x, const float* y, float* out, int n) {
  for (int i = 0; i < n; ++i) out[i] = 2 * x[i] + y[i];
}
void matmul(const float* a, const float* b, float* c, int n) {
  for (int i = 0; i < n; ++i)
    for (int j = 0; j < n; ++j) {
      float sum = 0;
      for (int k = 0; k < n; ++k) sum += a[i * n + k] * b[k * n + j];
      c[i * n + j] = sum;
    }
}
void softmax(const float* x, float* y, int rows, int n) {
  for (; rows--; x += n, y += n) {
    float top = -INFINITY, sum = 0;
    for (int i = 0; i < n; ++i) top = fmaxf(top, x[i]);
    for (int i = 0; i < n; ++i) sum += y[i] = expf(x[i] - top);
    for (int i = 0; i < n; ++i) y[i] /= sum;
  }
}
"""

cu = jk.Module(r"""
__global__ void saxpy(const float* x, const float* y, float* out, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = 2 * x[i] + y[i];
}

__global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float left[16][16], right[16][16];
  int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
  float sum = 0;
  for (int start = 0; start < n; start += 16) {
    left[y][x] = a[row * n + start + x];
    right[y][x] = b[(start + y) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * n + column] = sum;
}

template <bool kShuffle, class Combine>
__device__ float reduce(float value, Combine combine) {
  __shared__ float partial[256];
  int t = threadIdx.x;
  if (kShuffle) {
    for (int d = 16; d; d /= 2) value = combine(value, __shfl_xor_sync(~0u, value, d));
    if (t % 32 == 0) partial[t / 32] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < 8; ++warp) value = combine(value, partial[warp]);
    return value;
  }
  partial[t] = value;
  __syncthreads();
  for (int d = blockDim.x / 2; d; d /= 2) {
    if (t < d) partial[t] = combine(partial[t], partial[t + d]);
    __syncthreads();
  }
  return partial[0];
}

template <bool kShuffle>
__global__ void softmax(const float* x, float* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float top = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) top = fmaxf(top, x[i]);
  top = reduce<kShuffle>(top, [](float a, float b) { return fmaxf(a, b); });
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += y[i] = expf(x[i] - top);
  sum = reduce<kShuffle>(sum, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] /= sum;
}
""")


@jax.jit
def saxpy(x: jax.Array, y: jax.Array) -> jax.Array:
    return cu.saxpy(threads=x.size)(x, y, jk.out(x), x.size)


@jax.jit
def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return cu.matmul((len(a) // 16,) * 2, (16, 16))(a, b, jk.out(a), len(a))


@functools.partial(jax.jit, static_argnames="shuffle")
def softmax(x: jax.Array, shuffle: bool) -> jax.Array:
    return cu.softmax[shuffle](len(x), 256)(x, jk.out(x), x.shape[1])


def compile_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "loops.so")
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", path, "-lm"]
        subprocess.run(command, input=LOOPS, text=True, check=True)
        return ctypes.CDLL(path)


def on_threads(count: int, function: Callable, *arrays: np.ndarray) -> Callable[[], jax.Array]:
    operands = jax.device_put(arrays, jax.devices("cpu")[0])

    def call() -> jax.Array:
        with mock.patch.dict(os.environ, JAXKERN_CPU_THREADS=str(count)):
            return function(*operands).block_until_ready()

    return call


def against_c(
    name: str, target: float, kernel: Callable, loop: Callable, arrays: tuple, *sizes: int
) -> Row:
    expected = np.empty_like(arrays[0])
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*arrays, expected)]
    ours, plain = race(call := on_threads(1, kernel, *arrays), lambda: loop(*pointers, *sizes))
    np.testing.assert_allclose(call(), expected, rtol=1e-4, atol=1e-7)
    return Row(name, ours, "a C loop", plain, 1 / target)


def run() -> Iterator[Row]:
    loops = compile_loops()

    def random(*shape: int) -> np.ndarray:
        return np.random.default_rng(shape).random(shape, np.float32)

    x, square, rows = random(2**20), random(256, 256), random(2048, 256)
    yield against_c("saxpy, 2^20 floats", 100, saxpy, loops.saxpy, (x, x[::-1].copy()), x.size)
    yield against_c("Tiled matmul, 256^3", 10, matmul, loops.matmul, (square, square.T.copy()), 256)
    for shuffle, how in ((True, "shuffles"), (False, "a tree in shared memory")):
        kernel = functools.partial(softmax, shuffle=shuffle)
        name = f"Row softmax by {how}, 2048 x 256"
        yield against_c(name, 10, kernel, loops.softmax, (rows,), *rows.shape)

    large = np.tile(x, 8)
    whole, eighth = race(on_threads(1, saxpy, large, large), on_threads(1, saxpy, x, x))
    yield Row("saxpy, 2^23 floats", whole, "8 times 2^20", 8 * eighth)
    pooled, alone = race(*(on_threads(count, matmul, square, square) for count in (0, 1)))
    yield Row(f"Tiled matmul on {len(os.sched_getaffinity(0))} cores", pooled, "one thread", alone)
