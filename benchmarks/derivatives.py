"""Derived gradients.

Each gradient is derived from a forward kernel, and races a backward kernel written by hand and
JAX's gradient of the same function in plain JAX. All three must agree. The cotangent is an array.
Where the backward kernel needs the forward one's result, all sides also give that result. A target
of 0.8 allows 1.25 times the time of the kernel by hand, and 0.4 allows 2.5 times.

Where Warp is installed, its derived gradient of the same kernel runs too, outside JAX. Deriving is
timed from an empty cache once the forward kernel is compiled, as all that lowering the gradient
takes.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.harness import Row, race
from examples import recurrence, rms_norm, spiking

NEEDS = "gpu"

SOURCE = r"""
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void swish(const float* x, float* y, int n) {
  if (int i = THREAD; i < n) y[i] = x[i] / (1 + expf(-x[i]));
}
__global__ void swish_back(const float* x, const float* g, float* dx, int n) {
  if (int i = THREAD; i < n) {
    float s = 1 / (1 + expf(-x[i]));
    dx[i] = g[i] * s * (1 + x[i] * (1 - s));
  }
}

// A block for each index. Each of the two is the other's backward kernel.
__global__ void gather(const float* table, const int* rows, float* y) {
  y[THREAD] = table[rows[blockIdx.x] * blockDim.x + threadIdx.x];
}
__global__ void scatter(const float* x, const int* rows, float* table) {
  atomicAdd(&table[rows[blockIdx.x] * blockDim.x + threadIdx.x], x[THREAD]);
}

// The potential at each of the points `p` of the masses `q`, which are x, y, z and a mass.
__global__ void potential(const float4* p, const float4* q, float* y, int n) {
  float4 a = p[THREAD];
  float sum = 0;
  for (int j = 0; j < n; ++j) {
    float4 b = q[j];
    float dx = a.x - b.x, dy = a.y - b.y, dz = a.z - b.z;
    sum += b.w * rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
  }
  y[THREAD] = sum;
}
template <bool kMasses>
__global__ void potential_back(const float4* own, const float4* others, const float* g, float4* d,
                               int n) {
  float4 a = own[THREAD], sum = {};
  for (int j = 0; j < n; ++j) {
    float4 b = others[j];
    float dx = a.x - b.x, dy = a.y - b.y, dz = a.z - b.z;
    float r = rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f), w = (kMasses ? g[j] : b.w) * r;
    if (kMasses) sum.w += w;
    w *= r * r;
    sum.x += w * dx, sum.y += w * dy, sum.z += w * dz;
  }
  float scale = kMasses ? -a.w : -g[THREAD];
  d[THREAD] = {scale * sum.x, scale * sum.y, scale * sum.z, sum.w};
}

// It is symmetric, so it is its own backward kernel.
__global__ void laplace(const float* u, float* y, int n) {
  int c = THREAD, r = blockIdx.y * blockDim.y + threadIdx.y, i = r * n + c;
  y[i] = (c ? u[i - 1] : 0) + (c + 1 < n ? u[i + 1] : 0) + (r ? u[i - n] : 0) +
         (r + 1 < n ? u[i + n] : 0) - 4 * u[i];
}

template <class F>
__device__ float of_block(float v, F f) {
  __shared__ float parts[8];
  for (int step = 16; step; step /= 2) v = f(v, __shfl_xor_sync(~0u, v, step));
  if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = v;
  __syncthreads();
  v = parts[threadIdx.x % 8];
  __syncthreads();
  for (int step = 4; step; step /= 2) v = f(v, __shfl_xor_sync(~0u, v, step));
  return v;
}
__global__ void softmax(const float* x, float* y, int n) {
  x += blockIdx.x * n, y += blockIdx.x * n;
  float top = -1e30f, sum = 0;
  for (int j = threadIdx.x; j < n; j += 256) top = fmaxf(top, x[j]);
  top = of_block(top, [](float a, float b) { return fmaxf(a, b); });
  for (int j = threadIdx.x; j < n; j += 256) sum += expf(x[j] - top);
  float scale = 1 / of_block(sum, [](float a, float b) { return a + b; });
  for (int j = threadIdx.x; j < n; j += 256) y[j] = expf(x[j] - top) * scale;
}
__global__ void softmax_back(const float* y, const float* g, float* dx, int n) {
  y += blockIdx.x * n, g += blockIdx.x * n, dx += blockIdx.x * n;
  float dot = 0;
  for (int j = threadIdx.x; j < n; j += 256) dot += y[j] * g[j];
  dot = of_block(dot, [](float a, float b) { return a + b; });
  for (int j = threadIdx.x; j < n; j += 256) dx[j] = y[j] * (g[j] - dot);
}

__global__ void decay(const float* a, const float* x, float* h, int steps, int n) {
  float s = 0;
  for (int i = THREAD; i < steps * n; i += n) h[i] = s = a[i] * s + x[i];
}
__global__ void decay_back(const float* __restrict__ a, const float* __restrict__ h,
                           const float* __restrict__ g, float* da, float* dx, int steps, int n) {
  float carry = 0;
#pragma unroll 4
  for (int t = steps - 1, i = THREAD + t * n; t >= 0; --t, i -= n) {
    float total = carry + g[i];
    da[i] = t ? total * h[i - n] : 0, dx[i] = total, carry = total * a[i];
  }
}

// c = a b, where either may be read transposed.
template <bool kTurnA, bool kTurnB>
__global__ void matmul(const float* a, const float* b, float* c, int n) {
  __shared__ float as[16][17], bs[16][17];
  int x = threadIdx.x, y = threadIdx.y, column = blockIdx.x * 16, row = blockIdx.y * 16;
  float sum = 0;
  for (int k = 0; k < n; k += 16) {
    if (kTurnA) as[x][y] = a[(k + y) * n + row + x]; else as[y][x] = a[(row + y) * n + k + x];
    if (kTurnB) bs[x][y] = b[(column + y) * n + k + x]; else bs[y][x] = b[(k + y) * n + column + x];
    __syncthreads();
    for (int j = 0; j < 16; ++j) sum += as[y][j] * bs[j][x];
    __syncthreads();
  }
  c[(row + y) * n + column + x] = sum;
}
"""
cu = jk.Module(SOURCE)

Function = Callable[..., Any]


class Case(NamedTuple):
    """`by_hand(g, *args)` gives the cotangents of the first `count` arguments, after the value if
    `with_value`."""

    name: str
    kernel: Function
    by_hand: Function
    plain: Function
    args: tuple[jax.Array, ...]
    count: int
    target: float | None
    with_value: bool = False


def _normal(*shape: int, seed: int = 0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def _map(scale: int) -> Iterator[Case]:
    def kernel(x: jax.Array) -> jax.Array:
        return cu.swish(threads=x.size)(x, jk.out(x), x.size)

    def by_hand(g: jax.Array, x: jax.Array) -> Any:
        return (cu.swish_back(threads=x.size)(x, g, jk.out(x), x.size),)

    yield Case("A map, swish", kernel, by_hand, jax.nn.swish, (_normal(scale * 2**16),), 1, 0.8)


def _indexed(scale: int) -> Iterator[Case]:
    table, x = _normal(scale * 64, 256), _normal(scale * 256, 256)
    rows = jax.random.randint(jax.random.key(1), (len(x),), 0, len(table))

    def gather(table: jax.Array, rows: jax.Array) -> jax.Array:
        return cu.gather(len(rows), 256)(table, rows, jk.out(x))

    def scatter(x: jax.Array, rows: jax.Array) -> jax.Array:
        return cu.scatter(len(rows), 256)(x, rows, jk.out(table, fill=0))

    def summed(x: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, rows, len(table))

    back, take = (lambda g, _, rows: (scatter(g, rows),)), (lambda table, rows: table[rows])
    yield Case("A gather of rows", gather, back, take, (table, rows), 1, 0.8)
    back = lambda g, _, rows: (gather(g, rows),)  # noqa: E731
    yield Case("A scatter of rows", scatter, back, summed, (x, rows), 1, 0.8)


def _pairs(scale: int) -> Iterator[Case]:
    def kernel(p: jax.Array, q: jax.Array) -> jax.Array:
        return cu.potential(threads=len(p), block=128)(p, q, jk.out(len(p)), len(q))

    def back(masses: bool, g: jax.Array, own: jax.Array, others: jax.Array) -> jax.Array:
        launch = cu.potential_back[masses](threads=len(own), block=128)
        return launch(own, others, g, jk.out(own), len(others))

    def plain(p: jax.Array, q: jax.Array) -> jax.Array:
        squares = sum((p[:, None, i] - q[:, i]) ** 2 for i in range(3))
        return (q[:, 3] * jax.lax.rsqrt(squares + 0.01)).sum(1)

    args = tuple(_normal(max(scale * 64, 128), 4, seed=seed) for seed in range(2))
    one, name = (lambda g, p, q: (back(False, g, p, q),)), "A pairwise sum, in"
    yield Case(f"{name} each thread's own point", kernel, one, plain, args, 1, 0.8)
    both = lambda g, p, q: (back(False, g, p, q), back(True, g, q, p))  # noqa: E731
    yield Case(f"{name} the masses too", kernel, both, plain, args, 2, 0.8)


def _stencil(scale: int) -> Iterator[Case]:
    def kernel(u: jax.Array) -> jax.Array:
        return cu.laplace(threads=u.shape, block=(32, 8))(u, jk.out(u), len(u))

    def plain(u: jax.Array) -> jax.Array:
        wide = jnp.pad(u, 1)
        return wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:] - 4 * u

    args = (_normal(*[max(scale * 8, 32)] * 2),)
    yield Case("A 5-point stencil", kernel, lambda g, _: (kernel(g),), plain, args, 1, 0.4)


def _rows(scale: int) -> Iterator[Case]:
    def kernel(x: jax.Array) -> jax.Array:
        return cu.softmax(len(x), 256)(x, jk.out(x), x.shape[1])

    def by_hand(g: jax.Array, x: jax.Array) -> Any:
        y = kernel(x)
        return y, (cu.softmax_back(len(x), 256)(y, g, jk.out(x), x.shape[1]),)

    yield Case(
        "Softmax", kernel, by_hand, jax.nn.softmax, (_normal(scale * 16, 4096),), 1, 0.4, True
    )
    args = tuple(x.astype(jnp.bfloat16) for x in (_normal(scale * 32, 4096), _normal(4096)))
    own = _with_rule(rms_norm.rms_norm)
    name, bare = "The example's RMS norm", rms_norm.rms_norm.__wrapped__
    yield Case(name, bare, own, rms_norm.reference, args, 2, 0.4, True)


def _with_rule(op: Function) -> Function:
    return _pullback(op, 2, with_value=True)


def _recurrences(scale: int) -> Iterator[Case]:
    def kernel(a: jax.Array, x: jax.Array) -> jax.Array:
        return cu.decay(threads=x.shape[1])(a, x, jk.out(x), *x.shape)

    def by_hand(g: jax.Array, a: jax.Array, x: jax.Array) -> Any:
        h = kernel(a, x)
        return h, cu.decay_back(threads=x.shape[1])(a, h, g, jk.out(a), jk.out(x), *x.shape)

    def plain(a: jax.Array, x: jax.Array) -> jax.Array:
        return recurrence.reference(a[None], x[None])[0]

    a, x = jax.nn.sigmoid(_normal(256, scale * 256)), _normal(256, scale * 256, seed=1)
    yield Case("A recurrence", kernel, by_hand, plain, (a, x), 2, 0.4, True)
    args = tuple(v.reshape(4, -1, scale * 16) for v in (a, x))
    own, bare = _with_rule(recurrence.recurrence), recurrence.recurrence.__wrapped__
    yield Case("The example's recurrence", bare, own, recurrence.reference, args, 2, 0.4, True)


def _events(scale: int) -> Iterator[Case]:
    n, fan_out = scale * 96, 500
    spikes = (_normal(n) > 2.33).astype(jnp.float32)
    targets = jax.random.randint(jax.random.key(1), (n * fan_out,), 0, n)
    starts = jnp.arange(n + 1) * fan_out

    def deliver(weights: jax.Array, spikes: jax.Array, *wiring: jax.Array) -> jax.Array:
        return spiking.deliver.__wrapped__(spikes, weights, wiring)

    def by_hand(g: jax.Array, weights: jax.Array, spikes: jax.Array, *wiring: Any) -> Any:
        return (spiking.to_weights(g, spikes, wiring, jnp.zeros_like(weights)),)

    def plain(weights: jax.Array, spikes: jax.Array, _: Any, targets: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(jnp.repeat(spikes, fan_out) * weights, targets, n)

    args = _normal(n * fan_out), spikes, starts, targets
    yield Case("The example's spikes, in the weights", deliver, by_hand, plain, args, 1, 0.8)


def _matmul(scale: int) -> Iterator[Case]:
    def product(a: jax.Array, b: jax.Array, *turned: bool) -> jax.Array:
        return cu.matmul[turned or (False, False)](threads=a.shape)(a, b, jk.out(a), len(a))

    def by_hand(g: jax.Array, a: jax.Array, b: jax.Array) -> Any:
        return product(g, b, False, True), product(a, g, True, False)

    args = tuple(_normal(*[max(scale, 32)] * 2, seed=seed) for seed in range(2))
    plain = functools.partial(jnp.matmul, precision="highest")
    yield Case("A tiled matmul", product, by_hand, plain, args, 2, None)


def cases(scale: int = 1024) -> list[Case]:
    """At a scale of 1,024, most arrays hold 2^26 floats."""
    families = _map, _indexed, _pairs, _stencil, _rows, _recurrences, _events, _matmul
    return [case for family in families for case in family(scale)]


def _pullback(function: Function, count: int, with_value: bool) -> Function:
    def pulled(g: jax.Array, *args: jax.Array) -> Any:
        value, back = jax.vjp(lambda *own: function(*own, *args[count:]), *args[:count])
        return (value, back(g)) if with_value else back(g)

    return pulled


def gradients(case: Case) -> tuple[list[Any], tuple[jax.Array, ...]]:
    """The derived gradient, that by hand and JAX's, compiled, and their arguments."""
    like = jax.eval_shape(case.plain, *case.args)
    args = (_normal(*like.shape, seed=2).astype(like.dtype), *case.args)
    derived, plain = (_pullback(f, case.count, case.with_value) for f in (case.kernel, case.plain))
    return [jax.jit(f).lower(*args).compile() for f in (derived, case.by_hand, plain)], args


@jax.jit
def _error(found: Any, expected: Any) -> jax.Array:
    pairs = zip(*(jax.tree.leaves(each) for each in (found, expected)), strict=True)
    wide = [(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in pairs]
    return jnp.max(jnp.array([jnp.linalg.norm(a - b) / jnp.linalg.norm(b) for a, b in wide]))


def check(case: Case, compiled: list[Any], args: tuple[jax.Array, ...]) -> None:
    derived, *rivals = (each(*args) for each in compiled)
    tolerance = 1e-2 if args[0].dtype == jnp.bfloat16 else 1e-4
    for rival in rivals:
        np.testing.assert_array_less(_error(derived, rival), tolerance, err_msg=case.name)


def _warp(case: Case, args: tuple[jax.Array, ...], expected: jax.Array) -> Function | None:
    if importlib.util.find_spec("warp") is None:
        return None
    from benchmarks import warp_peer

    if case.name not in warp_peer.KERNELS:
        return None
    gradient = warp_peer.Gradient(case.name, *args)
    np.testing.assert_array_less(_error(gradient().found.numpy(), expected), 1e-4)
    return gradient


def _deriving() -> Row:
    def softmax(x: jax.Array) -> jax.Array:
        return fresh.softmax(len(x), 256)(x, jk.out(x), x.shape[1])

    fresh, x = jk.Module(SOURCE), jnp.ones((1000, 1000))
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, JAXKERN_CACHE_DIR=folder),
    ):
        softmax(x)
        start = time.perf_counter()
        jax.jit(_pullback(softmax, 1, False)).lower(x, x)
        return Row("Deriving the softmax's gradient", time.perf_counter() - start, "a second", 1, 1)


def run() -> Iterator[Row]:
    yield _deriving()
    every = cases()
    with ThreadPoolExecutor() as pool:
        prepared = list(pool.map(gradients, every))
    for case, (compiled, args) in zip(every, prepared, strict=True):
        check(case, compiled, args)
        ours, by_hand, plain = race(*(functools.partial(f, *args) for f in compiled), rounds=5)
        yield Row(case.name, ours, "a backward kernel by hand", by_hand, case.target)
        yield Row(case.name, ours, "plain JAX", plain)
        if warp := _warp(case, args, jax.tree.leaves(compiled[0](*args))[0]):
            yield Row(case.name, ours, "Warp", race(warp, rounds=5)[0])
        if case.name in ("A recurrence", "A tiled matmul"):
            alone = jax.jit(_pullback(case.kernel, case.count, False)).lower(*args).compile()
            tape, inputs = alone.memory_analysis().temp_size_in_bytes, case.args[0].nbytes
            yield Row(f"{case.name}: its tape", tape, "one input", inputs, unit="B")
