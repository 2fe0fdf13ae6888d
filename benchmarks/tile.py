"""Tile matmul.

`jk.tune` chooses among the configurations of examples/tile_matmul.py, checking each against
`jnp.dot`. Without the Tile toolchain, it takes the cubins that scripts/prebuild_tile.py has built
on another machine.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.harness import Row, race
from examples.tile_matmul import matmul
from scripts.prebuild_tile import TUNED, load_matmul, obtain

NEEDS = "gpu"


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as empty:
        if (folder := obtain(Path(empty), TUNED)) is None:
            return
        configs = [config | {"module": load_matmul(folder, **config)} for config in TUNED]
    a, b = jax.random.normal(jax.random.key(0), (2, 4096, 4096), jnp.bfloat16)
    dot = jax.jit(jnp.dot)
    tuning = jk.tune(
        lambda a, b, config: matmul(a, b, **config), a, b, expected=dot(a, b), config=configs
    )
    best = tuning.best["config"]
    ours, theirs = race(lambda: matmul(a, b, **best), lambda: dot(a, b))
    yield Row("Tuned Tile matmul, 4096^3 in bfloat16", ours, "jnp.dot", theirs, target=0.7)
