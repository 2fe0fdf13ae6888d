"""Checks on the GPU.

Each example runs under `jk.options(checked=True)`, and without it. The checked time includes
filling outputs with poison, and waiting for each launch. With `JAXKERN_BENCH_MEMCHECK=1`, the
unchecked program also runs once under compute-sanitizer's memcheck.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

import jaxkern as jk
from benchmarks.examples import require_close, workloads
from benchmarks.harness import Row, race

NEEDS = "gpu"


def run() -> Iterator[Row]:
    times = {}
    for name, function, args in workloads():
        checked, plain = (_compiled(function, args, setting) for setting in (True, False))
        require_close(checked(), plain(), 1e-4)
        times[name], unchecked = race(checked, plain, rounds=5)
        yield Row(name, times[name], "unchecked", unchecked, 0.25)
    if os.environ.get("JAXKERN_BENCH_MEMCHECK") == "1":
        for name, seconds in _under_memcheck().items():
            yield Row(name, times[name], "memcheck", seconds)


def _compiled(function: Callable[..., Any], args: Any, checked: bool) -> Callable[[], Any]:
    with jk.options(checked=checked):
        return functools.partial(jax.jit(function).lower(*args).compile(), *args)


def _under_memcheck() -> dict[str, float]:
    # Host backtraces take the GIL inside the driver, and libraries make failing calls on purpose.
    flags = ["--tool=memcheck", "--show-backtrace=device", "--report-api-errors=no"]
    code = "from benchmarks.checked import print_times; print_times()"
    command = ["compute-sanitizer", *flags, sys.executable, "-c", code]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def print_times() -> None:
    """The seconds of each example's second call."""
    times = {}
    for name, function, args in workloads():
        call = _compiled(function, args, False)
        jax.block_until_ready(call())
        start = time.perf_counter()
        jax.block_until_ready(call())
        times[name] = time.perf_counter() - start
    print(json.dumps(times))
