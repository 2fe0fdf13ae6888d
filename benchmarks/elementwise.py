"""Elementwise functions.

The simple function is `a * x + y` over 2^27 elements, with a scalar `a`: in float32, in bfloat16,
and with `y` broadcast along rows. Both sides move the same bytes, so times compare as bandwidths.

Kepler's equation is solved by Newton's method for 2^24 mean anomalies in [0, 2 pi), with
eccentricities in [0, 0.9). The plain function stops when its step is below 1e-5, and is compiled
with and without `--use_fast_math`. The tuned one takes the hardware's sine and division until its
step is below 1e-3, and then one step with the exact sine, which gives it XLA's accuracy. The rival
is the faster of a `while_loop` with the plain test, and as many unrolled steps as that loop takes.
The gradient is that of the sum, in both arguments. Its rival is the faster of `jax.grad` of the
unrolled steps, and an implicit derivative after them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import Row, race

NEEDS = "gpu"

SOURCE = r"""
template <class T> __device__ T axpy(T a, T x, T y) { return a * x + y; }

template <class T> __device__ T kepler(T mean, T e) {
  T angle = mean + e * sin(mean);
  for (int i = 0; i < 20; ++i) {
    T step = (angle - e * sin(angle) - mean) / (1 - e * cos(angle));
    angle -= step;
    if (fabs(step) < 1e-5f) break;
  }
  return angle;
}

template <class T> __device__ T tuned_kepler(T mean, T e) {
  T angle = mean + e * __sinf(mean);
  for (int i = 0; i < 20; ++i) {
    T step = __fdividef(angle - e * __sinf(angle) - mean, 1 - e * __cosf(angle));
    angle -= step;
    if (fabs(step) < 1e-3f) break;
  }
  return angle - __fdividef(angle - e * sin(angle) - mean, 1 - e * __cosf(angle));
}
"""
cu = jk.Module(SOURCE)


def _newton(angle: jax.Array, mean: jax.Array, e: jax.Array) -> jax.Array:
    return (angle - e * jnp.sin(angle) - mean) / (1 - e * jnp.cos(angle))


def _looped(mean: jax.Array, e: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The solution, and the number of steps that it took."""

    def body(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step = _newton(state[0], mean, e)
        return state[0] - step, state[1] + 1, jnp.abs(step).max()

    start = mean + e * jnp.sin(mean), 0, jnp.float32(1)
    return jax.lax.while_loop(lambda state: (state[2] >= 1e-5) & (state[1] < 20), body, start)[:2]


def _unrolled(steps: int) -> Callable[..., jax.Array]:
    def solve(mean: jax.Array, e: jax.Array) -> jax.Array:
        angle = mean + e * jnp.sin(mean)
        for _ in range(steps):
            angle -= _newton(angle, mean, e)
        return angle

    return solve


def _gradient(solve: Callable[..., jax.Array]) -> Callable[..., Any]:
    return jax.grad(lambda mean, e: solve(mean, e).sum(), (0, 1))


def _times(args: tuple[Any, ...], tolerance: float, *functions: Callable[..., Any]) -> list[float]:
    jitted = [jax.jit(function) for function in functions]
    expected = jax.tree.leaves(jitted[0](*args))
    for function in jitted[1:]:
        for a, b in zip(jax.tree.leaves(function(*args)), expected, strict=True):
            assert jnp.allclose(a, b, rtol=tolerance, atol=tolerance)
    return race(*(lambda function=function: function(*args) for function in jitted))


def _simple() -> Iterator[Row]:
    x, y = jax.random.normal(jax.random.key(0), (2, 2**15, 2**12))
    for name, args, tolerance in [
        ("float32", (x, y), 1e-5),
        ("bfloat16", (x.astype(jnp.bfloat16), y.astype(jnp.bfloat16)), 5e-2),
        ("float32, broadcast", (x, y[0]), 1e-5),
    ]:
        functions = jk.elementwise(cu.axpy), lambda a, x, y: a * x + y
        ours, xla = _times((1.5, *args), tolerance, *functions)
        yield Row(f"Elementwise a * x + y, {name}", ours, "XLA's fusion", xla, target=0.9)


def _kepler() -> Iterator[Row]:
    mean, e = jax.random.uniform(jax.random.key(0), (2, 2**24))
    args = 2 * np.pi * mean, 0.9 * e
    steps = int(jax.jit(_looped)(*args)[1])
    unrolled = _unrolled(steps)

    def implicit(mean: jax.Array, e: jax.Array) -> tuple[jax.Array, jax.Array]:
        angle = unrolled(mean, e)
        slope = 1 / (1 - e * jnp.cos(angle))
        return slope, slope * jnp.sin(angle)

    fast_math = jk.Module(SOURCE, options=["--use_fast_math"])
    ops = list(map(jk.elementwise, (cu.tuned_kepler, fast_math.kepler, cu.kepler)))
    values = [unrolled, lambda *xs: _looped(*xs)[0]]
    gradients = [_gradient(unrolled), implicit]
    for name, ours, rivals, tolerance in [
        ("Kepler's equation", ops, values, 1e-4),
        ("Kepler's gradient", list(map(_gradient, ops)), gradients, 2e-3),
    ]:
        tuned, fast, plain, *times = _times(args, tolerance, *ours, *rivals)
        best, rival = min(times), "the faster jax.numpy form"
        yield Row(f"{name}, tuned", tuned, rival, best, target=2)
        yield Row(f"{name}, plain with fast math", fast, rival, best, target=2)
        yield Row(f"{name}, plain", plain, rival, best)


def run() -> Iterator[Row]:
    yield from _simple()
    yield from _kepler()
