"""Starting up. Every sample is a fresh process with empty caches and JAX's backend started. It
times from importing the route to holding `x + 1` on 1024 floats. Medians of five samples; routes
through nvcc are sampled once. jaxkern's bytecode is compiled, as pip does when it installs."""

from __future__ import annotations

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import jaxkern
from benchmarks import peers
from benchmarks.harness import Row

NEEDS = "gpu"
_SAMPLES = 5
_TARGETS = {"Pallas on Triton": 1 / 1.25, "jax.ffi by hand": 40}

_FIRST_RESULT = """
import sys, time, jax, numpy as np
from benchmarks import peers
x = jax.numpy.arange(peers.SIZE, dtype="float32").block_until_ready()
print(flush=True), input()
for arguments in [(), (2,)] if sys.argv[1] in ("jaxkern", "pallas_triton") else [()]:
    start = time.perf_counter()
    y = jax.jit(getattr(peers, sys.argv[1])(*arguments))(x).block_until_ready()
    print(time.perf_counter() - start, flush=True)
    assert (np.asarray(y) == np.asarray(x) + len(arguments) + 1).all()
"""

_IMPORTS = """
from time import perf_counter as now
times = [now()]
import jax; times.append(now())
import jaxkern; times.append(now())
from jaxkern import Module, op, out; times.append(now())
from jaxkern._toolchain import pathfinder; pathfinder.defer()
import cuda.bindings.nvrtc; times.append(now())
print(*(after - before for before, after in zip(times, times[1:])))
"""


def run() -> Iterator[Row]:
    compileall.compile_dir(os.path.dirname(jaxkern.__file__), quiet=1)  # A checkout may have none.
    samples = [map(float, _python(_IMPORTS).communicate()[0].split()) for _ in range(_SAMPLES)]
    jax, package, names, bindings = map(statistics.median, zip(*samples, strict=True))
    yield Row("`import jaxkern`, after jax", package, "`import jax`", jax, 10)
    yield Row("The same, with `Module`, `op` and `out`", package + names, "`import jax`", jax)
    yield Row(
        "Importing cuda-python's NVRTC bindings, as jaxkern does", bindings, "`import jax`", jax
    )

    rivals = peers.installed()
    times = _first_results([peers.jaxkern, *rivals.values()])
    ours = times[peers.jaxkern]
    for name, route in rivals.items():
        yield Row("Source to first result", ours[0], name, times[route][0], _TARGETS.get(name))
    if peers.pallas_triton in times:
        yield Row(
            "The same for a second kernel",
            ours[1],
            "Pallas on Triton",
            times[peers.pallas_triton][1],
        )


def _python(code: str, *args: str, **env: str) -> subprocess.Popen[str]:
    command, pipe = [sys.executable, "-Wignore", "-c", code, *args], subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | env, stdin=pipe, stdout=pipe, text=True)


def _first_results(routes: list[peers.Route]) -> dict[peers.Route, list[float]]:
    """All processes start at once, and are timed one by one when all are idle."""
    slow = (peers.jax_ffi, peers.jax_tvm_ffi)
    order = [route for i in range(_SAMPLES) for route in routes if i == 0 or route not in slow]
    times: dict[peers.Route, list[list[float]]] = {route: [] for route in routes}
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _python(
                _FIRST_RESULT,
                route.__name__,
                CUDA_CACHE_DISABLE="1",
                JAXKERN_CACHE_DIR=f"{folder}/{i}",
                CUPY_CACHE_DIR=f"{folder}/{i}",
            )
            for i, route in enumerate(order)
        ]
        for process in processes:
            process.stdout.readline()
        for route, process in zip(order, processes, strict=True):
            times[route].append([float(t) for t in process.communicate("\n")[0].split()])
            assert process.returncode == 0, f"{route.__name__} gave a wrong result"
    return {
        route: [*map(statistics.median, zip(*samples, strict=True))]
        for route, samples in times.items()
    }
