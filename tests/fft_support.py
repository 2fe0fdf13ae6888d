"""Callbacks and comparisons that the tests of jk.fft share."""

import jax
import numpy as np
from support import normal

import jaxkern as jk

light = jk.Module(r"""
__device__ float2 times(float2 a, float2 b) {
  return make_float2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}
__device__ float real(size_t i, const float* x) { return x[i]; }
__device__ float2 pair(size_t i, const float2* x) { return x[i]; }
__device__ float scaled(size_t i, const float* x, float a) { return a * x[i]; }
__device__ float2 weighted(size_t i, const float2* x, const float2* w) { return times(x[i], w[i]); }
__device__ void keep(size_t i, float2 v, float2* y) { y[i] = v; }
__device__ void keep_real(size_t i, float v, float* y) { y[i] = v; }
__device__ void filter(size_t i, float2 v, const float2* h, int n, float2* y) {
  y[i] = times(v, h[i % n]);
}
__device__ void power(size_t i, float2 v, float* y) { y[i] = v.x * v.x + v.y * v.y; }
__device__ void add(size_t i, float2 v, float2* y) { y[i].x += v.x, y[i].y += v.y; }
""")


def signal(*shape, dtype=np.complex64, seed=0):
    x = normal(*shape, dtype=np.float64, seed=seed)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * normal(*shape, dtype=np.float64, seed=seed + 1000)
    return x.astype(dtype)


def wide(x):
    x = np.asarray(x)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def assert_close(got, expected):
    """Within a few roundings of the largest value, in the precision of `got`."""
    assert isinstance(got, jax.Array) and got.shape == expected.shape
    assert (got.dtype.kind == "c") == (expected.dtype.kind == "c")
    tolerance = 100 * np.finfo(got.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(np.asarray(got), expected, rtol=0, atol=tolerance)
