"""Runs a call under `checked=True`, and in the interpreter for an independent answer."""

import contextlib
import re

import jax
import jaxkern._native
import numpy as np
import pytest
from kernels import kernel

import jaxkern as jk
from jaxkern._launch.launch import rehearsing

HELPERS = """
__constant__ int table[4] = {1, 2, 3, 4};
__device__ int counts[3];
__device__ __noinline__ int* pass(int* p) { return p + blockIdx.x; }
__device__ __noinline__ int* escape(int t) { int a[2] = {t, t}; return pass(a); }
__device__ __noinline__ int pick(const int* p, int i) { return p[i]; }
__device__ int descend(int n) { return n ? descend(n + 1) * 3 % n : 0; }
"""


@contextlib.contextmanager
def checking():
    with jk.options(checked=True), rehearsing(jax.default_backend() == "cpu"):
        yield


@contextlib.contextmanager
def interpreting():
    cpu = jax.devices("cpu")[0]
    with jk.options(checked=False), rehearsing(False), jax.default_device(cpu):
        yield


def message(call, mode=checking):
    """The error of the call, from the kernel's name to the end of its description."""
    before = jaxkern._native.launch_count()
    with mode(), pytest.raises((jax.errors.JaxRuntimeError, ValueError)) as error:
        jax.block_until_ready(call())
    # The interpreter would find a missed fault itself, in the same words, and not end the launch.
    if mode is checking and jax.default_backend() == "cpu":
        assert jaxkern._native.launch_count() > before, f"The guards missed: {error.value}"
    found = re.search(
        r"jaxkern: (kernel .*:(\n    line .*)?\n  .*?\.)(?! [A-Z]|\w)", str(error.value)
    )
    assert found, error.value
    return found[1]


def same_message(call):
    found = message(call)
    assert found == message(call, interpreting)
    return found


def same_values(call):
    with checking():
        found = jax.device_get(call())
    with jk.options(checked=False):
        jax.tree.map(np.testing.assert_array_equal, found, jax.device_get(call()))
    return found


def launch(body, grid=1, block=64, shared=0, *, before=HELPERS, size=None):
    """A call of `k(const int* x, int* y)`, where `x` counts from zero and `y` starts as zeros."""
    k, size = kernel(body, before), size or int(np.prod(grid) * np.prod(block))
    return lambda: k(grid, block, shared)(np.arange(size, dtype=np.int32), jk.out((size,), fill=0))


COPY = """__shared__ __align__(16) int s[64]; int to = %s, from = %s, bytes = %s;
  if (t < %d) asm volatile("cp.async.ca.shared.global [%%0], [%%1], 16, %%2;"
    :: "r"((unsigned)__cvta_generic_to_shared(s + to)), "l"(x + from), "r"(bytes) : "memory");
  asm volatile("cp.async.wait_all;" ::: "memory"); __syncthreads(); y[t] = s[t];"""

FAULTS = {
    "y[t - 1] = 1;": "out-of-bounds write of 4 bytes at y[-1]",
    "y[t - 1u] = 1;": "y[4294967295]",
    "y[t - 1] = x[t + 1];": "y[-1]",
    "atomicAdd(y + 64, 1);": "atomic write of 4 bytes at y[64]",
    "y[t] = ((const char*)x)[256 + t];": "read of 1 byte at x[64]",
    "\ny[t] = __ldg(x + 64);": "source.cu:4",
    "((int4*)y)[t] = {t, t, t, t};": "write of 16 bytes at y[64]",
    "*(int4*)(y + 1) = {t, t, t, t};": "misaligned write of 16 bytes at y[1]",
    "y[t] = *(const int*)((const char*)x + x[2]);": "misaligned read of 4 bytes at x[0] plus 2",
    "const_cast<int*>(x)[t + 3] = 1;": "write to an input: write of 4 bytes at x[3]",
    "atomicMax(const_cast<int*>(x), t);": "write to an input",
    "y[t] = ((int*)(size_t)x[0])[t];": "null pointer",
    "*(int*)((-1ll << 50) * x[1]) = 1;": "wild pointer: 0xfffc000000000000",
    "y[t] = pick(x, t + 1);": "x[64]",
    "y[t] = (x[t] % 2 ? x : y)[t + 1];": "x[64]",
    "const int* p = x; for (int i = 0; i < x[3]; ++i) y[t] += p[t + i], p = i ? x : y + 64;": (
        "y[65]"
    ),
    "__shared__ float tile[8][4]; tile[0][t] = t; __syncthreads(); y[t] = tile[1][1];": "tile[32]",
    """__shared__ int s[66]; s[t] = t; __syncthreads();
    if (t == 63) y[t] = s[t] + s[t + 1] + s[t + 2] + s[t + 3] + s[t + 4];""": "s[66]",
    "extern __shared__ float rest[]; rest[t] = 1;": "and `shared` in the launch",
    "int a[5]; for (int i = 0; i < 5; ++i) a[i] = x[i]; y[t] = a[t];": "byte 20 of local memory",
    "y[t] = *escape(t);": "local memory of a function that has returned",
    "y[t] = table[t];": "table[4]",
    "counts[t] = 1;": "counts[3]",
    COPY % ("4 * t", "4 * t + 4", "x[16]", 16): "read of 16 bytes at x[64]",
    COPY % ("4 * t", "0", "x[16]", 17): "write of 16 bytes at s[16]",
    "assert(x[t] < 40);": "(40, 0, 0):\n    line 3 | assert(x[t] < 40);\n  assertion `x[t] < 40`",
    "if (t == 9) __trap();": "trap",
    "y[t] = ((int (*)(int))(size_t)x[t])(t);": "null function pointer",
    "int* p = (int*)malloc(8); p[x[2]] = t; y[t] = *p;": "byte 8 of a block from malloc",
    "volatile int* p = (int*)malloc(8); free((int*)p); y[t] = *p;": "has been freed",
    "free(y);": "not from malloc",
    'printf("%d %s", t, (const char*)(y + 64));': "read of 1 byte at y[64]",
}


SOUND = [
    "y[t] = (x + (y - x))[t] + 1;",
    "y[t] = ((const int*)(((size_t)x + 15) / 16 * 16))[t] + *(const int*)((size_t)(x + t) & ~15);",
    "const int* volatile p = x - 1000; y[t] = p[1000 + t];",
    "__shared__ const int* p; if (!t) p = x + 64; __syncthreads(); y[t] = p[-1 - t];",
    "y[t] = *(const int*)__shfl_xor_sync(~0u, (size_t)(t % 2 ? x + t : table + 1), 1);",
    "const int* p = t % 2 ? x : nullptr; y[t] = p ? p[t] : table[t % 4];",
    """__shared__ int s[64]; int a[4] = {t, 1, 2, 3}; s[t] = t; __syncthreads();
    const int* all[] = {x, s, a, counts}; y[t] = all[x[t] % 4][x[2]];""",
    """int* p[2]; for (int i = 0; i < x[2]; ++i) *(p[i] = new int) = t + i;
    y[t] = *p[0] * *p[1]; delete p[0], delete p[1];""",
    "if (t >= 40) return; __shared__ int s[40]; s[t] = x[t]; __syncthreads(); y[t] = s[39 - t];",
    """__shared__ const int* ends[2]; if (!t) ends[0] = y, ends[1] = x + 64; __syncthreads();
    y[t] = ends[x[1]][-1];""",
    "y[t] = sinf(x[t] * 1e9f) * 1000;",
    COPY % ("4 * t", "t < 8 ? 4 * t : 1000", "t < 8 ? x[16] : 0", 16),
]


TILES = """#include <mma.h>
using namespace nvcuda::wmma;
__global__ void k(const __half* a, float* c, int at) {
  fragment<matrix_a, 16, 16, 16, __half, row_major> p;
  fragment<matrix_b, 16, 16, 16, __half, col_major> q;
  fragment<accumulator, 16, 16, 16, float> r;
  load_matrix_sync(p, a, 16), load_matrix_sync(q, a + at, 16), fill_fragment(r, 0);
  mma_sync(r, p, q, r), store_matrix_sync(c, r, 16, mem_row_major);
}
__global__ void rows(int* y, int step) {
  __shared__ __align__(16) int s[32];
  s[threadIdx.x] = threadIdx.x, __syncwarp();
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(y[threadIdx.x])
    : "r"((unsigned)__cvta_generic_to_shared(s + threadIdx.x * step)) : "memory");
}"""
