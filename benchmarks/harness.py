"""How the benchmarks time their work and state their results.

A benchmark module has `NEEDS`, which is "gpu" or "cpu", and `run()`, which yields `Row`s. The first
sentence of its docstring is its title in the docs, and the rest is its method.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


@dataclass(frozen=True)
class Row:
    """jaxkern's cost beside a rival's. The target is met if `rival / ours >= target`."""

    name: str
    ours: float
    rival_name: str
    rival: float
    target: float | None = None
    unit: str = "s"  # or "B"

    @property
    def speedup(self) -> float:
        return self.rival / self.ours

    @property
    def met(self) -> bool:
        return self.target is None or self.speedup >= self.target


def race(*calls: Callable[[], Any], rounds: int = 9, seconds: float = 0.02) -> list[float]:
    """The median seconds that each call takes, after a warm-up.

    The calls take turns, so that drift hits all alike. A turn queues about `seconds` of calls
    and waits once, which hides the cost of dispatch behind any longer work.
    """
    counts = []
    for call in calls:
        _turn(call, 1)
        counts.append(max(1, min(2000, round(seconds / _turn(call, 2)))))
    turns = [[_turn(c, n) for c, n in zip(calls, counts, strict=True)] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _turn(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / count


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read plus bytes written each second, when XLA negates 1 GiB of random floats."""
    x = jax.random.uniform(jax.random.key(0), (2**28,))
    negate = jax.jit(jnp.negative)
    return 2 * x.nbytes / race(lambda: negate(x))[0]
