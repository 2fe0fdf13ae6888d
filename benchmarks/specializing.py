"""Specialising.

Each kernel runs as jaxkern builds it by default, and with `specialize=False`, which is the
compiler's own code. The first three find their place by dividing a flat index by their size
arguments. The examples follow, where `specialize=True` shows what folding gives when it is forced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.examples import require_close, workloads
from benchmarks.harness import Row, race

NEEDS = "gpu"

cu = jk.Module(r"""
__global__ void periodic(const float* u, float* v, int nx, int ny, int nz) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= nx * ny * nz) return;
  int x = i % nx, y = i / nx % ny, z = i / (nx * ny);
  auto at = [&](int x, int y, int z) {
    return u[((z + nz) % nz * ny + (y + ny) % ny) * nx + (x + nx) % nx];
  };
  v[i] = at(x - 1, y, z) + at(x + 1, y, z) + at(x, y - 1, z) + at(x, y + 1, z) + at(x, y, z - 1) +
         at(x, y, z + 1) - 6 * u[i];
}

template <class Index>
__global__ void im2col(const float* image, float* columns, Index channels, Index height,
                       Index width, Index k) {
  Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= channels * k * k * height * width) return;
  Index x = i % width, y = i / width % height, rest = i / width / height;
  Index dx = rest % k, dy = rest / k % k, channel = rest / k / k;
  x += dx - k / 2, y += dy - k / 2;
  bool inside = 0 <= x && x < width && 0 <= y && y < height;
  columns[i] = inside ? image[(channel * height + y) * width + x] : 0;
}
""")


def periodic(u: jax.Array) -> jax.Array:
    return cu.periodic(threads=u.size)(u, jk.out(u), *u.shape[::-1])


def im2col(index: str, image: jax.Array, k: int = 3) -> jax.Array:
    columns = jk.out((len(image), k, k, *image.shape[1:]), jnp.float32)
    return cu.im2col[index](threads=image.size * k * k)(image, columns, *image.shape, k)


def run() -> Iterator[Row]:
    u = jax.random.uniform(jax.random.key(0), (300, 400, 500))
    for name, function, x in (
        ("Periodic stencil, 300 x 400 x 500", periodic, u),
        ("im2col, 3 x 3 of 64 x 400 x 500", functools.partial(im2col, "int"), u[:64]),
        ("The same with 64-bit indices", functools.partial(im2col, "long long"), u[:64]),
    ):
        default, off = _race(function, (x,), None, False)
        yield Row(name, default, "`specialize=False`", off, 1.4)
    for name, function, args in workloads():
        default, forced, off = _race(function, args, None, True, False)
        yield Row(name, default, "`specialize=False`", off, 0.97)
        yield Row(f"{name}, forced", forced, "`specialize=False`", off)


def _race(function: Callable[..., Any], args: Any, *settings: bool | None) -> list[float]:
    calls = []
    for setting in settings:
        with jk.options(specialize=setting):
            calls.append(functools.partial(jax.jit(function).lower(*args).compile(), *args))
    for call in calls[:-1]:
        require_close(call(), calls[-1](), 1e-4)
    return race(*calls, rounds=5)
