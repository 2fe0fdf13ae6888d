"""Folding a launch's integers into its machine code changes its speed, and nothing else."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo, gpu_launches, normal

import jaxkern as jk
from jaxkern._arch import ONE_WAVE
from jaxkern._launch.specializing import LEAST_THREADS, MOST_VARIANTS
from jaxkern._toolchain import nvrtc

SOURCE = r"""
template <class T> __global__ void divide(const T* x, T* q, T* r, T by, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) q[i] = x[i] / by, r[i] = x[i] % by;
}
__global__ void roll(const float* x, float* y, float scale, int width, int n, int unused) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = scale * x[i / width * width + (i + 1) % width];
}
struct Rows { float scale; int width; short shift[2]; };
__global__ void roll_by(const float* x, float* y, Rows rows, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    y[i] = rows.scale * x[i / rows.width * rows.width + (i + rows.shift[1]) % rows.width];
}
__global__ void plain(const float* x, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[n - 1 - i];
}
__global__ void walk(const float* x, float* y, int steps, int width) {
  int i = blockIdx.x * blockDim.x + threadIdx.x, first = i % width;
  for (int k = 0; k < steps; ++k) y[i] = k ? y[i] + x[first + k] : 0;
}
__global__ void waves(const float* x, float* y, int terms, int width) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = __fdividef(x[i % width], width);
  for (int k = 0; k < terms; ++k) sum = __fadd_rn(sum, __sinf(k + 0.5f));
  y[i] = sum;
}
"""
cu = jk.Module(SOURCE)
ROWS = jax.ShapeDtypeStruct((LEAST_THREADS,), np.float32)


def run(function, *args, specialize=True):
    """As a GPU runs it."""
    with jk.options(specialize=specialize):
        return gpu_launches(jax.jit(lambda *args: function(*args)), *args)[1]


def image(function, *args, specialize=None):
    with jk.options(specialize=specialize):
        text = cuda_hlo(lambda *args: function(*args), *args)
    return re.search(r'image = "((?:[^"\\]|\\.)*)"', text)[1]


def roll(x, width=37, scale=2.0, unused=0, module=cu):
    return module.roll(threads=x.size)(x, jk.out(x), scale, width, x.size, unused)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64", "int16", "uint8"])
def test_quotients_and_remainders_are_exact(dtype, x64):
    rng, (least, most) = np.random.default_rng(0), (np.iinfo(dtype).min, np.iinfo(dtype).max)
    drawn = [int(rng.integers(1, most >> shift, dtype=dtype)) for shift in (0, 2, 5)]
    divisors = [1, 2, 3, 7, 14, 64, 125, most // 2, most // 2 + 1, most // 2 + 2, most, *drawn]
    for by in divisors + [-7] * (least < 0):
        edges = (least, 0, by, most // by * by, -(-least // by * by), most)
        near = [min(max(edge + step, least), most) for edge in edges for step in (-1, 0, 1)]
        x = np.concatenate([np.array(near, dtype), rng.integers(least, most, 46, dtype=dtype)])
        q, r = run(lambda x: cu.divide(threads=64)(x, jk.out(x), jk.out(x), by, 64), x)  # noqa: B023
        wanted = [abs(n) // abs(by) * (1 if (n < 0) == (by < 0) else -1) for n in x.tolist()]
        assert q.tolist() == wanted, by
        assert r.tolist() == [n - k * by for n, k in zip(x.tolist(), wanted, strict=True)], by


def test_fields_the_grid_and_the_block_are_folded_under_vmap_and_grad():
    def rolled(x):
        rows = {"scale": 3.0, "width": 7, "shift": (5, 2)}
        return cu.roll_by(2, 8)(x, jk.out(x), rows, x.size).reshape(-1, 7)

    def expected(x):
        return 3 * jnp.roll(x.reshape(-1, 7), -2, 1)

    x = normal(5, 63)
    np.testing.assert_array_equal(run(jax.vmap(rolled), x), jax.vmap(expected)(x))
    found, wanted = (jax.grad(lambda x, f=f: (f(x) ** 2).sum()) for f in (rolled, expected))
    np.testing.assert_allclose(run(found, x[0]), wanted(x[0]), rtol=1e-6)


def test_a_traced_integer_is_not_folded():
    x = normal(35)
    for width in (5, 7):
        wanted = 2 * np.roll(x.reshape(-1, width), -1, 1).ravel()
        np.testing.assert_array_equal(run(roll, x, jnp.int32(width)), wanted)


def test_approximate_instructions_give_the_same_bits():
    def waves(x):
        return cu.waves(1, 64)(x, jk.out(x), 5, 37)

    x = normal(64)
    assert image(waves, x, specialize=True) != image(waves, x, specialize=False)
    np.testing.assert_array_equal(run(waves, x), run(waves, x, specialize=False))


def test_by_default_only_large_launches_that_divide_are_specialized():
    def plain(x):
        return cu.plain(threads=x.size)(x, jk.out(x), x.size)

    few = jax.ShapeDtypeStruct((74,), np.float32)
    assert image(roll, ROWS) == image(roll, ROWS, specialize=True)
    for function, x in ((roll, few), (plain, ROWS)):
        assert image(function, x) == image(function, x, specialize=False)
        assert image(function, x) != image(function, x, specialize=True)


def test_a_launch_of_one_wave_is_not_specialized_for_a_division_before_its_loop():
    def walk(x):
        return cu.walk(threads=x.size)(x, jk.out(x), 100, 37)

    def roll_by(x):
        rows = {"scale": 1.0, "width": 7, "shift": (5, 2)}
        return cu.roll_by(threads=x.size)(x, jk.out(x), rows, x.size)

    many = jax.ShapeDtypeStruct((2 * ONE_WAVE,), np.float32)
    for function, x, folds in ((walk, many, True), (walk, ROWS, False), (roll_by, ROWS, True)):
        expected = image(function, x, specialize=folds)
        assert image(function, x) == expected != image(function, x, specialize=not folds)


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("JAXKERN_SPECIALIZE", "0")
    assert image(roll, ROWS) == image(roll, ROWS, specialize=False)
    assert image(roll, ROWS) != image(roll, ROWS, specialize=True)


def test_floats_and_unused_integers_make_no_variant():
    assert image(lambda x: roll(x, scale=5.0, unused=9), ROWS) == image(roll, ROWS)

    def roll_by(scale):
        rows = {"scale": scale, "width": 7, "shift": (5, 2)}
        return lambda x: cu.roll_by(threads=x.size)(x, jk.out(x), rows, x.size)

    assert image(roll_by(1.0), ROWS, specialize=True) == image(roll_by(3.0), ROWS, specialize=True)


def test_variants_are_bounded_and_need_no_compiler(monkeypatch):
    own = jk.Module(SOURCE.replace("(i + 1) % width", "(i + 3) % width"))
    general = image(lambda x: roll(x, module=own), ROWS, specialize=False)
    monkeypatch.delattr(nvrtc, "run")
    widths = [*range(3, 3 + MOST_VARIANTS + 2), 3]
    found = [image(lambda x, w=width: roll(x, w, module=own), ROWS) for width in widths]
    assert len({general, *found[:MOST_VARIANTS]}) == MOST_VARIANTS + 1
    assert found[MOST_VARIANTS:] == [general, general, found[0]]
