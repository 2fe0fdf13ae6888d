"""What a launch costs. The tiny kernel is `x + 1` on 1024 floats, and a `scan` has 500 steps.
Eager calls with a changing number multiply those floats by it, and no number comes twice.
The row-dot kernel takes 4096 examples of 8 x 2048 floats, with a vector each. `lax.map`
scales 16 rows of 32 MiB, each of which is copied out of its array and back into one. Compile times
are medians of five, with JAX's caches cleared and the kernel itself already compiled."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import peers
from benchmarks.harness import Row, race

NEEDS = "gpu"
Step = Callable[[jax.Array], jax.Array]

_STEPS = 500

_ROW_DOT = """
template <bool by_hand>
__global__ void row_dot(const float* x, const float* w, float* y, int n) {
  size_t example = by_hand ? blockIdx.y : 0;
  x += example * gridDim.x * n, w += example * n, y += example * gridDim.x;
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += x[blockIdx.x * n + i] * w[i];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  __shared__ float warps[4];
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x == 0) y[blockIdx.x] = warps[0] + warps[1] + warps[2] + warps[3];
}
"""

_SCALE = """
__global__ void scale(const float4* x, float a, float4* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) { float4 v = x[i]; y[i] = {a * v.x, a * v.y, a * v.z, a * v.w}; }
}
"""

_TIMES = """
template <class T> __global__ void times(const float* x, T a, float* y, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * a;
}
"""


def run() -> Iterator[Row]:
    available = peers.installed()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        builds = [pool.submit(_build_row_dot)] if "jax.ffi by hand" in available else []
        rivals = dict(
            zip(available, pool.map(lambda route: route(), available.values()), strict=True)
        )
    for build in builds:
        build.result()
    x, ours = jnp.arange(peers.SIZE, dtype=jnp.float32), peers.jaxkern()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield from _in_a_scan(x, ours, rivals)
    yield _alone_in_a_scan(x, ours)
    yield from _eager(x, ours)
    yield from _changing(x)
    yield from _vmapped(sequential=bool(builds))
    yield _mapped_rows()
    yield _traced_scalar()
    if builds:
        times = _compile_times(x, 256, ours, rivals["jax.ffi by hand"])
        yield Row(
            "Tracing and compiling 256 calls", times[0], "jax.ffi.ffi_call", times[1], 1 / 1.3
        )
    large, small = _compile_times(x, 200, _with_table(128_000), _with_table(2))
    yield Row("Compiling 200 calls of a 500 KB image", large, "a small image", small, 1 / 3)


def _repeat(step: Step, times: int, x: jax.Array) -> jax.Array:
    for _ in range(times):
        x = step(x)
    return x


def _scanned(step: Step, kernels: int, x: jax.Array) -> Callable[[], jax.Array]:
    def body(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return _repeat(step, kernels, x), None

    f = jax.jit(lambda x: jax.lax.scan(body, x, length=_STEPS)[0])
    np.testing.assert_array_equal(f(x), x + _STEPS * kernels)
    return functools.partial(f, x)


def _in_a_scan(x: jax.Array, ours: Step, rivals: dict[str, Step]) -> Iterator[Row]:
    calls = [_scanned(step, 8, x) for step in (ours, *rivals.values())]
    first, *others = (seconds / (8 * _STEPS) for seconds in race(*calls))
    targets = {"jax.ffi by hand": 1 / 1.05, "Pallas on Triton": 1}
    for name, seconds in zip(rivals, others, strict=True):
        yield Row("One of 8 tiny kernels in a scan body", first, name, seconds, targets.get(name))


def _alone_in_a_scan(x: jax.Array, ours: Step) -> Row:
    first, second = race(_scanned(ours, 1, x), _scanned(lambda x: x + 1, 1, x))
    return Row("A scan step of one tiny kernel", first / _STEPS, "XLA's fusion", second / _STEPS, 1)


def _eager(x: jax.Array, ours: Step) -> Iterator[Row]:
    op, jitted = jk.op(ours), jax.jit(lambda x: x + 1)
    op.defjvp(lambda primals, tangents: (op(*primals), *tangents))
    np.testing.assert_array_equal([op(x), ours(x)], [jitted(x)] * 2)
    times = race(lambda: op(x), lambda: ours(x), lambda: jitted(x), rounds=21)
    yield Row("Eager call of an op", times[0], "a jitted jax.numpy call", times[2], 1 / 1.1)
    yield Row("Eager bare launch", times[1], "a jitted jax.numpy call", times[2], 1 / 2)


def _changing(x: jax.Array) -> Iterator[Row]:
    cu, n = jk.Module(_TIMES), x.size

    def times(ctype: str) -> Callable[[jax.Array, float], jax.Array]:
        kernel = cu.times[ctype]
        return lambda x, a: kernel(threads=n)(x, a, jk.out(x), n)

    cases = {
        "Eager bare launch with a new float each call": (times("float"), 0.25),
        "The same for a `double` parameter": (times("double"), 0.25),
        "The same with a new integer each call": (times("int"), 1),
        "Eager call of an op with a new float each call": (jk.op(times("float")), 0.25),
    }
    for name, (ours, step) in cases.items():
        for a in (step, 2 * step, 3 * step):
            np.testing.assert_array_equal(ours(x, a), x * a)
        numbers = itertools.count(4 * step, step)
        first, second = race(
            lambda ours=ours, numbers=numbers: ours(x, next(numbers)),
            lambda numbers=numbers: x * next(numbers),
            rounds=15,
        )
        yield Row(name, first, "`x * a`", second, 1 / 1.25)


def _build_row_dot() -> None:
    launch = (
        "row_dot<false><<<y->element_count(), 128, 0, stream>>>"
        "(x.typed_data(), w.typed_data(), y->typed_data(), w.element_count())"
    )
    peers.handwritten("row_dot", _ROW_DOT, ["x", "w"], launch)


def _vmapped(sequential: bool) -> Iterator[Row]:
    kernel = jk.Module(_ROW_DOT).row_dot
    x = jax.random.normal(jax.random.key(0), (4096, 8, 2048))
    w = jax.random.normal(jax.random.key(1), (4096, 2048))
    ours = jax.vmap(lambda x, w: kernel[False](8, 128)(x, w, jk.out(8), 2048))
    rivals = {
        "the kernel batched by hand": (
            lambda x, w: kernel[True]((8, 4096), 128)(x, w, jk.out((4096, 8)), 2048),
            1 / 1.05,
        )
    }
    if sequential:
        one = jax.ffi.ffi_call("row_dot", peers.like(x[0, :, 0]), vmap_method="sequential")
        rivals['vmap_method="sequential"'] = (jax.vmap(one), 100)
    for name, (rival, target) in rivals.items():
        calls = [functools.partial(jax.jit(f), x, w) for f in (ours, rival)]
        np.testing.assert_array_equal(calls[0](), calls[1]())
        times = race(*calls)
        yield Row("vmap of a row-dot kernel", times[0], name, times[1], target)


def _mapped_rows() -> Row:
    scale = jk.Module(_SCALE).scale
    xs = jax.random.normal(jax.random.key(0), (16, 2**23))

    def scaled(x: jax.Array) -> jax.Array:
        return scale(threads=x.size // 4)(x, 1.5, jk.out(x), x.size // 4)

    mapped, vmapped = jax.jit(functools.partial(jax.lax.map, scaled)), jax.jit(jax.vmap(scaled))
    assert (mapped(xs) == 1.5 * xs).all() and (vmapped(xs) == 1.5 * xs).all()
    times = race(lambda: mapped(xs), lambda: vmapped(xs))
    return Row("lax.map over large rows", times[0], "vmap, which copies none", times[1])


def _traced_scalar() -> Row:
    scale = jk.Module(_SCALE).scale
    x, a = jax.random.normal(jax.random.key(0), (2**28,)), jnp.float32(1.5)
    ours = jax.jit(lambda x, a: scale(threads=x.size // 4)(x, a, jk.out(x), x.size // 4))
    fused = jax.jit(jnp.multiply)
    assert (ours(x, a) == fused(x, a)).all()
    times = race(lambda: ours(x, a), lambda: fused(x, a))
    return Row("Scaling 1 GiB by a traced scalar", times[0], "XLA's fusion", times[1], 0.95)


def _with_table(size: int) -> Step:
    values = ",".join(map(str, np.random.default_rng(0).integers(2**31, size=size)))
    kernel = jk.Module(f"""
        __device__ const int table[] = {{{values}}};
        __global__ void look_up(const float* x, float* y) {{
          y[threadIdx.x] = table[unsigned(x[threadIdx.x]) % {size}];
        }}""").look_up
    assert len(kernel.cubin) > 4 * size
    return lambda x: kernel(1, x.size)(x, jk.out(x))


def _compile_times(x: jax.Array, calls: int, *steps: Step) -> list[float]:
    def once(step: Step) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(functools.partial(_repeat, step, calls)).lower(x).compile()
        return time.perf_counter() - start

    samples = [[once(step) for step in steps] for _ in range(6)][1:]
    return [statistics.median(times) for times in zip(*samples, strict=True)]
