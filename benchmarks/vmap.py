"""vmap of small examples. Each kernel is written for one example and vmapped. Its rival is the same
arithmetic in a kernel written for the whole batch: in blocks of 256 threads that hold many
examples, or for the 3-D grid with the example in `blockIdx.z`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxkern as jk
from benchmarks.harness import Row, race

NEEDS = "gpu"

cu = jk.Module(r"""
#define GLOBAL (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void square(const float* x, float* y, int n) {
  int i = GLOBAL;
  if (i < n) y[i] = x[i] * x[i] + 1;
}

template <bool by_hand>
__global__ void rotate(const float* x, float* y) {
  if (by_hand) x += 4 * size_t(GLOBAL), y += 4 * size_t(GLOBAL);
  float a = x[0], b = x[1], c = x[2], d = x[3];
  y[0] = a - b, y[1] = a + b, y[2] = c - d, y[3] = c + d;
}

template <bool by_hand>
__global__ void normalise(const float* x, float* y) {
  int i = by_hand ? GLOBAL : threadIdx.x;
  float v = x[i], sum = v * v;
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  y[i] = v * rsqrtf(sum);
}

template <bool by_hand>
__global__ void reverse(const float* x, float* y) {
  __shared__ float row[by_hand ? 256 : 32];
  int i = by_hand ? GLOBAL : threadIdx.x;
  row[threadIdx.x] = x[i];
  if (by_hand) __syncwarp(); else __syncthreads();
  y[i] = row[threadIdx.x ^ 31];
}

__global__ void tiles(const float* x, float* y) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int i = block * blockDim.x + threadIdx.x;
  y[i] = 2 * x[i] + blockIdx.y;
}
""")


def run() -> Iterator[Row]:
    yield _compare(
        "2^23 examples of `threads=4`",
        (2**23, 4),
        lambda x: cu.square(threads=x.size)(x, jk.out(x), x.size),
        lambda x: cu.square(threads=x.size)(x, jk.out(x), x.size),
    )
    yield _compare(
        "2^23 examples of one thread",
        (2**23, 4),
        lambda x: cu.rotate[False](1, 1)(x, jk.out(x)),
        lambda x: cu.rotate[True](threads=len(x))(x, jk.out(x)),
    )
    yield _compare(
        "2^20 examples of one warp, with shuffles",
        (2**20, 32),
        lambda x: cu.normalise[False](1, 32)(x, jk.out(x)),
        lambda x: cu.normalise[True](threads=x.size)(x, jk.out(x)),
    )
    yield _compare(
        "2^20 examples of one warp, with shared memory and a barrier",
        (2**20, 32),
        lambda x: cu.reverse[False](1, 32)(x, jk.out(x)),
        lambda x: cu.reverse[True](threads=x.size)(x, jk.out(x)),
    )
    yield _compare(
        "8,192 examples of a (2, 2, 4) grid",
        (8192, 16, 256),
        lambda x: cu.tiles((2, 2, 4), 256)(x, jk.out(x)),
        lambda x: cu.tiles((2, 2, 4 * len(x)), 256)(x, jk.out(x)),
    )


def _compare(name: str, shape: tuple[int, ...], one: Callable, by_hand: Callable) -> Row:
    x = jax.random.normal(jax.random.key(0), shape)
    calls = [functools.partial(jax.jit(f), x) for f in (jax.vmap(one), by_hand)]
    np.testing.assert_array_equal(calls[0](), calls[1]())
    ours, rival = race(*calls)
    return Row(name, ours, "the kernel batched by hand", rival, 1 / 1.25)
