"""Random kernels, launches and nestings of vmap, each compared with a loop bit for bit.

For a long run: `PYTHONPATH=tests python -m random_launches FIRST_SEED LAST_SEED`.
"""

import math
import random
import sys
from unittest import mock

import jax
import numpy as np
from support import gpu_launches

import jaxkern as jk
from jaxkern._launch import batching

BLOCKS = [1, 1, 2, 3, 5, (2, 2), (3, 2, 2), 16, 32, 32, (8, 4), 33, (8, 8), 96, 128, 256, (16, 16)]
# Each lets through thread 0, and with any thread the one before it in x.
GUARDS = [
    "",
    "if (i >= n) return;",
    "if (t >= n) return;",
    "if ((long long)threadIdx.x - n >= 0 || threadIdx.y > n / 2) return;",
    "if (t > x[0] % n) return;",
    "if (t >= n) { if (t == T - 1) y[i] = 7; return; }",
]
STEPS = {
    "indices": "v = mix(v, indices());",
    "called": "v = mix(v, called_indices());",
    "divergent": "for (unsigned k = v % 5; k; --k) v = mix(v, x[(i + k) % size]);",
    "local": "{ unsigned a[4] = {v, t, b, 9}; a[v % 4] += 5; v = mix(a[x[0] % 4], v); }",
    "wide": "v = mix(v, sum(*reinterpret_cast<const uint4*>(x)));",
    "float": "z[i] = fmaf(z[i], a, v % 64);",
    "atomic": "atomicAdd(total, v);",
    "lane": '{ unsigned l; asm("mov.u32 %0, %%laneid;" : "=r"(l)); v = mix(v, l); }',
    "shuffle": "v = mix(v, __shfl_xor_sync(~0u, v, 1) + __shfl_down_sync(~0u, v, 4));",
    "ballot": "v = mix(v, __ballot_sync(~0u, v & 1));",
    "shared": """{ __shared__ unsigned s[THREADS], first; s[t] = v; if (!t) first = v;
        __syncthreads(); v = mix(v + first, s[t - (threadIdx.x > 0)]); }""",
    "dynamic": """{ extern __shared__ unsigned d[]; d[t] = v; __syncthreads();
        v = mix(v + dynamic_size(), read(d, t - (threadIdx.x > 0))); }""",
    "count": "v = mix(v, __syncthreads_count(v & 1));",
}
SOURCE = r"""
__device__ unsigned mix(unsigned a, unsigned b) { return (a ^ a >> 15) * 2654435761u + b; }
__device__ unsigned sum(uint4 q) { return q.x + q.y + q.z + q.w; }
__device__ unsigned code(uint3 at) { return mix(mix(at.x, at.y), at.z); }
__device__ unsigned indices() {
  return mix(mix(code(threadIdx), code(blockIdx)), mix(code(blockDim), code(gridDim)));
}
__device__ __noinline__ unsigned called_indices() { return indices(); }
__device__ __noinline__ unsigned read(const unsigned* from, int at) { return from[at]; }
__device__ unsigned dynamic_size() {
  unsigned bytes; asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes)); return bytes;
}
__global__ void BOUNDS k(
    const unsigned* x, int size, float a, int n, unsigned* y, float* z, unsigned* total) {
  int T = blockDim.x * blockDim.y * blockDim.z;
  int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x, i = b * T + t;
  GUARD
  unsigned v = x[i % size];
  STEPS
  y[i] = v;
}
"""


def random_launch(rng):
    """A function of three arrays, the shapes of those, and words for a failure."""
    grid = [rng.choice([1, 1, 2, 3]) for _ in "xyz"] if rng.random() < 0.6 else [1]
    block, n, size = rng.choice(BLOCKS), rng.choice([1, 3, 4, 9, 40]), rng.choice([5, 6, 8])
    threads = int(np.prod(block))
    guard, steps = rng.choice(GUARDS), rng.sample(sorted(STEPS), rng.randint(1, 4))
    source = SOURCE.replace("GUARD", guard).replace("STEPS", "\n".join(map(STEPS.get, steps)))
    bounds = rng.choice(["", "", f"__launch_bounds__({threads}, 2)"])
    kernel = jk.Module(source.replace("BOUNDS", bounds).replace("THREADS", str(threads))).k
    launch, count = (
        kernel(grid, block, 4 * threads * ("dynamic" in steps)),
        math.prod(grid) * threads,
    )

    def function(x, a, z):
        return launch(x, size, a, n, jk.out(count, fill=1), jk.inout(z), jk.out((), fill=2))

    return function, [(size,), (), (count,)], f"{grid=} {block=} {n=} {guard!r} {steps} {bounds}"


def random_nesting(rng):
    """The size of each level, outermost first, and which of the three arrays it maps."""
    sizes = rng.choice([[2], [7], [37], [3, 5], [4, 1], [2, 3, 2]])
    masks = [rng.randint(1, 7) for _ in sizes]
    return sizes, [tuple(0 if mask >> i & 1 else None for i in range(3)) for mask in masks]


def check(seed):
    rng, values = random.Random(seed), np.random.default_rng(seed)
    function, shapes, words = random_launch(rng)
    sizes, levels = random_nesting(rng)
    leading = [[n for n, axes in zip(sizes, levels, strict=True) if axes[i] == 0] for i in range(3)]
    x = values.integers(2**32, size=(*leading[0], *shapes[0]), dtype=np.uint32)
    a, z = (values.standard_normal((*leading[i], *shapes[i]), np.float32) for i in (1, 2))
    mapped = function
    for axes in reversed(levels):
        mapped = jax.vmap(mapped, axes)
    # Small limits make a small batch be packed, change its dimension and be split.
    busy, longest = rng.choice([1, 1, 1, 4, 2048]), rng.choice([None, None, (60, 12, 6)])
    with mock.patch.multiple(batching, BUSY_BLOCKS=busy, MAX_GRID=longest or batching.MAX_GRID):
        launches, results = gpu_launches(jax.jit(mapped), x, a, z)
    words = f"{seed=} {words} {sizes=} {levels=} {busy=} {longest=}"
    assert longest or launches == 1, words
    one = jax.jit(function)
    for index in np.ndindex(*sizes):
        at = [tuple(n for n, ax in zip(index, levels, strict=True) if ax[i] == 0) for i in range(3)]
        for result, expected in zip(results, one(x[at[0]], a[at[1]], z[at[2]]), strict=True):
            assert np.asarray(result)[index].tobytes() == np.asarray(expected).tobytes(), words


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        check(seed)
