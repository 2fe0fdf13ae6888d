"""Times calls of a compiled function.

Each call is an execution of its own, so XLA has nothing to merge, hoist or drop. Starting one
costs the host more than a small kernel takes. So on a GPU a gate kernel holds the stream while the
calls queue up behind it, and the device's clock times them as they run back to back.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._arguments.markers import out
from jaxkern._module import Module
from jaxkern._target.options import options

Run = Callable[[], Any]

_MOST_CALLS = 16  # JAX blocks the host once about twice as many are in flight.
_TURN_SECONDS = 2e-3
_LONGEST_GATE = 5e-3

_GATE = r"""
__global__ void gate(const unsigned* nanoseconds, uint2* opened) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < *nanoseconds);
  *opened = make_uint2(now, now >> 32);
}
"""


class Stopwatch:
    """Takes samples of the seconds that `run` needs on `devices`, after warming it up."""

    def __init__(self, run: Run, devices: Sequence[Any]) -> None:
        self._run = run
        self._gpu = devices[0] if len(devices) == 1 and devices[0].platform == "gpu" else None
        self._calls, self._queueing = 1, 0.0
        _wait(run())
        single = self._turn()
        self._calls = max(1, min(_MOST_CALLS, int(_TURN_SECONDS / single)))
        self._queueing *= self._calls
        self._samples = [single] if self._calls == 1 else []

    @property
    def seconds(self) -> float:
        """The lower quartile of the samples, since a disturbance only ever adds time."""
        return sorted(self._samples)[(len(self._samples) - 1) // 4]

    def sample(self) -> None:
        self._samples.append(self._turn())

    def _turn(self) -> float:
        elapsed = self._on_host() if self._gpu is None else self._on_gpu()
        return max(elapsed, 1e-9) / self._calls

    def _on_host(self) -> float:
        start = time.perf_counter()
        for _ in range(self._calls):
            _wait(self._run())
        return time.perf_counter() - start

    def _on_gpu(self) -> float:
        hold = min(_LONGEST_GATE, 2 * self._queueing + 3e-4)
        delays = jax.device_put([np.uint32(hold * 1e9), np.uint32(0)], self._gpu)
        jax.block_until_ready(delays)
        gate = _gate(self._gpu)
        opened = gate(delays[0])
        start = time.perf_counter()
        for _ in range(self._calls):
            result = self._run()
        self._queueing = time.perf_counter() - start
        closed = gate(delays[1])
        _wait(result)
        first, last = (int(np.asarray(stamp).view(np.uint64)[0]) for stamp in (opened, closed))
        return (last - first) * 1e-9


def _wait(result: Any) -> None:
    jax.block_until_ready(result)
    jax.effects_barrier()


@functools.cache
def _gate(gpu: Any) -> Callable[[jax.Array], jax.Array]:
    """Waits for so many nanoseconds on the device, and then reads its clock."""
    kernel = Module(_GATE).gate

    @jax.jit
    def gate(nanoseconds: jax.Array) -> jax.Array:
        with options(arch="sm_" + gpu.compute_capability.replace(".", ""), checked=False):
            return kernel(1, 1)(nanoseconds, out(2, np.uint32))

    return gate
