"""The example kernels.

Each rival is the fastest of several forms in plain JAX, and must give the same result. The backward
recurrence races a reversed scan written by hand, and cuSPARSE is given the transposed matrix that
suits it. A copy's time is that in which the measured copy bandwidth moves each input and each
output once.

The backward recurrence and the forward RMS norm have a target against that copy alone. They run at
its speed, as does XLA's RMS norm, so no kernel could gain more on their rivals.

The particles, the wave and the hash grid have no backward kernel. Their gradients are derived, and
race JAX's own of their references. Those that scan run with 1, 8 and 32 steps unrolled.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import sparse

from benchmarks.harness import Row, copy_bandwidth, race
from examples import (
    farthest_points,
    hash_grid,
    histogram,
    langevin,
    recurrence,
    rms_norm,
    spiking,
    wave_equation,
)

NEEDS = "gpu"

Function = Callable[..., Any]

_UNROLLS = 1, 8, 32


def run() -> Iterator[Row]:
    for rows in (_recurrence, _histogram, _farthest_points, _spiking, _rms_norm):
        yield from rows()
    for rows in (_langevin, _wave, _hash_grid):
        yield from rows()


def workloads() -> Iterator[tuple[str, Function, Any]]:
    """Examples with their arguments, for the benchmarks that run them under an option."""

    def with_gradient(function: Function) -> Function:
        return jax.value_and_grad(lambda *args: function(*args).sum(dtype=jnp.float32))

    a, b = _uniform(2, (16, 2048, 4096))
    yield "Gated recurrence, forward", recurrence.recurrence, (a, b)
    yield "Gated recurrence, with its gradient", with_gradient(recurrence.recurrence), (a, b)
    yield "Histogram", histogram.histogram, ((a.ravel() * histogram.BINS).astype(jnp.int32),)
    x = a.reshape(-1, 4096).astype(jnp.bfloat16)
    yield "RMS norm, with its gradient", with_gradient(rms_norm.rms_norm), (x, x[0] + 1)
    sample = jax.vmap(functools.partial(farthest_points.farthest_points, count=1024))
    yield "Farthest-point sampling", sample, (jnp.floor(_uniform(1, (32, 8192, 3))[0] * 1024),)
    weights, wiring, _, inputs = _network(100_000, 500, 20)
    network = with_gradient(spiking.network)
    yield "Spiking network, with its gradient", network, (weights, wiring, inputs)


def _recurrence(shape: tuple[int, ...] = (16, 2048, 4096)) -> Iterator[Row]:
    a, b, dh = _uniform(3, shape)
    name, rival = f"Gated recurrence {shape}", "`associative_scan`"

    ours, plain = _race((a, b), recurrence.recurrence, _associative)
    yield _against_copy(f"{name}, forward", ours, 3 * a.nbytes, 0.85)
    yield Row(f"{name}, forward", ours, rival, plain, 2.5)

    def backward(a: jax.Array, h: jax.Array, dh: jax.Array) -> tuple[jax.Array, jax.Array]:
        db = _associative(jnp.pad(a[:, 1:], ((0, 0), (0, 1), (0, 0))), dh, reverse=True)
        return db * jnp.pad(h[:, :-1], ((0, 0), (1, 0), (0, 0))), db

    args = a, recurrence.recurrence(a, b), dh
    ours, plain = _race(args, lambda a, h, dh: recurrence.backward((a, h), dh), backward)
    yield _against_copy(f"{name}, backward", ours, 5 * a.nbytes, 0.85)
    yield Row(f"{name}, backward", ours, rival, plain)


def _associative(a: jax.Array, b: jax.Array, reverse: bool = False) -> jax.Array:
    def compose(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return jax.lax.associative_scan(compose, (a, b), reverse, axis=1)[1]


def _histogram(power: int = 27, copies: int = 1024) -> Iterator[Row]:
    def private(values: jax.Array) -> jax.Array:
        """Neighbours count in different copies, so that few atomic additions collide."""
        counts = jnp.zeros((copies, histogram.BINS), jnp.int32)
        bins = counts.at[jnp.arange(values.size) % copies, values]
        return bins.add(1, mode="drop", wrap_negative_indices=False).sum(axis=0)

    values = (_uniform(1, (2**power,))[0] * histogram.BINS).astype(jnp.int32)
    ours, plain = _race((values,), histogram.histogram, private, tolerance=0)
    name = f"256-bin histogram of 2^{power} values"
    yield _against_copy(name, ours, values.nbytes, 0.85)
    yield Row(name, ours, f"scatter into {copies} copies", plain)


def _farthest_points(clouds: int = 32, n: int = 8192, count: int = 1024) -> Iterator[Row]:
    def unrolled(points: jax.Array) -> jax.Array:
        axes = points.T

        def choose(nearest: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            index = jnp.argmax(nearest)
            x, y, z = (axes - axes[:, index, None]) ** 2
            return jnp.minimum(nearest, x + y + z), index

        return jax.lax.scan(choose, jnp.full(n, jnp.inf), length=count, unroll=32)[1]

    # Whole coordinates make distances exact, so that both must choose the same points.
    points = jnp.floor(_uniform(1, (clouds, n, 3))[0] * 1024)
    kernel = functools.partial(farthest_points.farthest_points, count=count)
    ours, plain = _race((points,), jax.vmap(kernel), jax.vmap(unrolled), tolerance=0)
    name = f"Farthest-point sampling, {count} of {clouds} x {n}, by `vmap`"
    yield Row(name, ours, "unrolled `lax.scan`", plain, 5)


def _spiking(n: int = 100_000, fan_out: int = 500, steps: int = 20) -> Iterator[Row]:
    weights, wiring, transposed, inputs = _network(n, fan_out, steps)

    def by_rows(weights: jax.Array, wiring: Any, inputs: jax.Array) -> jax.Array:
        matrix = sparse.CSR((weights, wiring[1], wiring[0]), shape=(n, n))
        return spiking.simulate(lambda s, _: (sparse.csr_matvec(matrix, s), None), inputs)

    def gradient(network: Function) -> Function:
        return jax.grad(lambda *args: network(*args).sum())

    order, *sources = transposed
    args = (weights, wiring, inputs), (weights[order], sources, inputs)
    name = f"Spiking network, {n:,} neurons x {fan_out} synapses, 1% active, {steps} steps"
    for part, wrap in (("forward", lambda f: f), ("with its gradient", gradient)):
        calls = _compile((wrap(spiking.network), args[0]), (wrap(by_rows), args[1]))
        found, expected = (call() for call in calls)
        if part == "forward":
            assert 0.009 < found[1:].mean() < 0.011
        require_close(found if part == "forward" else found[order], expected, 1e-4)
        ours, plain = race(*calls, rounds=5)
        yield Row(f"{name}, {part}", ours, "`jax.experimental.sparse`", plain, 5)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _network(n: int, fan_out: int, steps: int) -> tuple[Any, ...]:
    """Weak random synapses with sorted targets, and inputs that make 1% of neurons spike."""
    strengths, places = _uniform(2, (n, fan_out))
    band = n // fan_out
    targets = (jnp.arange(fan_out) * band + (places * band).astype(jnp.int32)).ravel()
    rows, order = jnp.arange(n + 1), jnp.argsort(targets)
    transposed = order, jnp.searchsorted(targets[order], rows), order // fan_out
    inputs = 2 * (_uniform(1, (steps, n))[0] < 0.01).astype(jnp.float32)
    return 0.02 * (strengths.ravel() - 0.5), (rows * fan_out, targets), transposed, inputs


def _rms_norm(shape: tuple[int, ...] = (32768, 4096)) -> Iterator[Row]:
    x, dy = ((array - 0.4).astype(jnp.bfloat16) for array in _uniform(2, shape))
    weight, name = x[0] + 1, f"RMS norm, bfloat16 {shape}"
    forward = rms_norm.rms_norm, rms_norm.reference
    backward = [lambda x, w, dy, f=f: jax.vjp(f, x, w)[1](dy) for f in forward]
    for part, functions, args, arrays in (
        ("forward", forward, (x, weight), 2),
        ("backward", backward, (x, weight, dy), 3),
    ):
        ours, plain = _race(args, *functions, tolerance=2**-8)
        yield _against_copy(f"{name}, {part}", ours, arrays * x.nbytes, 0.85)
        yield Row(f"{name}, {part}", ours, "XLA", plain, None if part == "forward" else 1)


def _langevin(n: int = 2**20, steps: int = 256) -> Iterator[Row]:
    def bound(diffuse: Function, **more: int) -> Function:
        return lambda temperature, key, x: diffuse(key, x, temperature, steps, **more)

    args = jnp.float32(0.3), jax.random.key(0), 4 * _uniform(1, (n,))[0] - 2
    rivals = [bound(langevin.reference, unroll=unroll) for unroll in _UNROLLS]
    name = f"Random walks of {n:,} particles, {steps} steps"
    yield from _with_derived(name, args, bound(langevin.diffuse), "`lax.scan`", rivals)


def _wave(plucks: int = 264, cells: int = 1024, steps: int = 1000) -> Iterator[Row]:
    def bound(ring: Function, **more: int) -> Function:
        return jax.vmap(functools.partial(ring, steps=steps, **more), (None, 0))

    noise, shapes = _uniform(2, (plucks, cells))
    args = 0.6 + 0.2 * noise[0], shapes - 0.5
    rivals = [bound(wave_equation.reference, unroll=unroll) for unroll in _UNROLLS]
    name = f"Wave equation, {plucks} x {cells} cells by `vmap`, {steps} steps"
    yield from _with_derived(name, args, bound(wave_equation.ring), "`lax.scan`", rivals)


def _hash_grid(n: int = 2**20, levels: int = 16, rows: int = 2**19) -> Iterator[Row]:
    def bound(encode: Function) -> Function:
        return lambda tables, points, scales: encode(points, tables, scales)

    scales = jnp.round(jnp.geomspace(16, 2048, levels))
    args = _uniform(1, (levels, rows, 2))[0] - 0.5, _uniform(1, (n, 3))[0], scales
    name = f"Hash grid, {n:,} points in 3-D, {levels} levels of {rows:,} rows"
    ours, plain = bound(hash_grid.encode), bound(hash_grid.reference)
    yield from _with_derived(name, args, ours, "XLA", [plain])


def _with_derived(
    name: str, args: Any, ours: Function, rival: str, forms: list[Function]
) -> Iterator[Row]:
    """The value, and then with it the gradient of its squares in the first argument."""

    def with_gradient(function: Function) -> Function:
        return jax.value_and_grad(lambda *args: jnp.mean(function(*args) ** 2))

    for part, wrap in (("forward", lambda f: f), ("with its derived gradient", with_gradient)):
        calls = _compile(*((wrap(function), args) for function in (ours, *forms)))
        for call in calls[1:]:
            # A fused multiply-add moves a point within a fine cell, and long paths drift apart.
            require_close(calls[0](), call(), 1e-3)
        own, *others = race(*calls, rounds=5)
        yield Row(f"{name}, {part}", own, rival, min(others))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _uniform(count: int, shape: tuple[int, ...]) -> list[jax.Array]:
    return [jax.random.uniform(jax.random.key(seed, impl="rbg"), shape) for seed in range(count)]


def _against_copy(name: str, seconds: float, size: int, target: float | None = None) -> Row:
    return Row(name, seconds, "copying as many bytes", size / copy_bandwidth(), target)


def _race(args: Any, ours: Function, rival: Function, tolerance: float = 1e-5) -> list[float]:
    calls = _compile((ours, args), (rival, args))
    require_close(*(call() for call in calls), tolerance)
    return race(*calls)


def _compile(*jobs: tuple[Function, Any]) -> list[Callable[[], Any]]:
    def bind(function: Function, args: Any) -> Callable[[], Any]:
        return functools.partial(jax.jit(function).lower(*args).compile(), *args)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(bind, *zip(*jobs, strict=True)))


def require_close(found: Any, expected: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        error = _relative_error(a, b)
        assert error <= tolerance, f"The results differ by {error} of their norm."


@jax.jit
def _relative_error(found: jax.Array, expected: jax.Array) -> jax.Array:
    expected = expected.astype(jnp.float32)
    return jnp.linalg.norm((found - expected).ravel()) / jnp.linalg.norm(expected.ravel())
