"""Kernels and ops that the tests of `jk.op` share."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

cu = jk.Module(r"""
#define FOR_EACH(n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)
template <class T> __global__ void times(const T* x, const T* w, T* y, int n, int columns) {
  FOR_EACH(n) y[i] = x[i] * w[i % columns];
}
__global__ void cube_value(const float* x, const float* w, float* y, int n, int columns) {
  FOR_EACH(n) y[i] = x[i] * x[i] * x[i] * w[i % columns];
}
__global__ void cube_forward(const float* x, const float* w, const float* dx, const float* dw,
                             float* y, float* dy, int n, int columns) {
  FOR_EACH(n) {
    y[i] = x[i] * x[i] * x[i] * w[i % columns];
    dy[i] = x[i] * x[i] * (3 * dx[i] * w[i % columns] + x[i] * dw[i % columns]);
  }
}
__global__ void cube_reverse(const float* x, const float* w, const float* g, float* dx, int n,
                             int columns) {
  FOR_EACH(n) dx[i] = 3 * x[i] * x[i] * w[i % columns] * g[i];
}
__global__ void column_dot(const float* x, const float* g, float* dw, int n, int columns) {
  FOR_EACH(columns) {
    float sum = 0;
    for (int j = i; j < n; j += columns) sum += x[j] * g[j];
    dw[i] = sum;
  }
}
__global__ void take(const float* x, const int* index, float* y, int* sign, int n) {
  FOR_EACH(n) y[i] = x[index[i]], sign[i] = x[index[i]] > 0;
}
__global__ void put(const float* g, const int* index, float* dx, int n) {
  FOR_EACH(n) atomicAdd(dx + index[i], g[i]);
}
__global__ void stencil(const float* x, float* y, int n, int side) {
  FOR_EACH(n) y[i] = 3 * x[i] - x[(i + side + n) % n];
}
""")


def times(x, w):
    """A bare launch of `x * w`, where `w` is one row."""
    return cu.times(threads=x.size, block=32)(x, w, jk.out(x), x.size, w.size)


def column_dot(x, g):
    columns = x.shape[-1]
    return cu.column_dot(threads=columns, block=32)(x, g, jk.out((columns,)), x.size, columns)


def plain_cube(x, w):
    return x**3 * w


def make_cube(*rules, **options):
    """`x**3 * w` with the named rules, which are all bare launches."""

    def launch(kernel, x, w, *args):
        return kernel(threads=x.size, block=32)(x, w, *args, x.size, w.size)

    @jk.op(reference=plain_cube if "reference" in rules else None, **options)
    def cube(x, w):
        return launch(cu.cube_value, x, w, jk.out(x))

    def backward(residuals, g):
        x, w = residuals
        cubes = launch(cu.cube_value, x, jnp.ones_like(w), jk.out(x))
        return launch(cu.cube_reverse, x, w, g, jk.out(x)), column_dot(cubes, g)

    def forward(primals, tangents):
        like = jk.out(primals[0].shape)
        return launch(cu.cube_forward, *primals, *tangents, like, like)

    if "vjp" in rules:
        cube.defvjp(lambda x, w: (cube(x, w), (x, w)), backward)
    if "jvp" in rules:
        cube.defjvp(forward)
    return cube


def make_product(**options):
    """`x * w`, which is linear in each argument."""

    @jk.op(**options)
    def product(x, w):
        return times(x, w)

    product.deftranspose(lambda g, x, w: times(g, w))
    product.deftranspose(lambda g, x, w: column_dot(x, g), argnum=1)
    return product


def assert_trees_close(found, expected, tolerance=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype != jax.dtypes.float0:
            wide = np.promote_types(np.float64, a.dtype) if a.dtype.kind == "c" else np.float64
            a, b = np.asarray(a).astype(wide), np.asarray(b).astype(wide)
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def launches(function, *args):
    """The number of launches in the compiled program."""
    text = jax.jit(function).lower(*args).compile().as_text()
    return len(re.findall('custom_call_target="jaxkern_(?!report)', text))
