"""Compiling Tile kernels.

From source to a cubin for sm_90, with no cache, against the nvcc of the same CUDA version. Medians
of five turns. It needs the extra `tile`, and no GPU.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jaxkern as jk
from benchmarks.harness import Row
from examples import tile_matmul
from jaxkern._toolchain import toolkit
from scripts import prebuild_tile

NEEDS = "cpu"
ROUNDS = 5

_ADD, _, _ = prebuild_tile.SOURCE.partition("template")
_MATMUL = "matmul<__nv_bfloat16, 128, 128, 64, 1, 1>"
KERNELS = {
    "vector add": (_ADD, "add"),
    "matmul": (tile_matmul.SOURCE, _MATMUL),
}


def with_jaxkern(source: str, name: str) -> bytes:
    with jk.options(arch="sm_90a"):
        return jk.Module(source)[name].cubin


def with_nvcc(source: str, name: str) -> bytes:
    nvcc = toolkit.program("nvcc")
    env = {key: value for key, value in os.environ.items() if not key.startswith("CUDA_")}
    with tempfile.TemporaryDirectory() as folder:
        instance = f"template __tile_global__ decltype({name}) {name};" * name.endswith(">")
        Path(folder, "k.cu").write_text(source + instance)
        command = [nvcc, "-tilecubin", "-tile-only", "-std=c++20", "-arch=sm_90", "k.cu", "-o", "k"]
        subprocess.run(command, cwd=folder, env=env, check=True)
        return Path(folder, "k").read_bytes()


def run() -> Iterator[Row]:
    if not prebuild_tile.has_toolchain():
        return
    for label, (source, name) in KERNELS.items():
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for compiler, seconds in zip((with_jaxkern, with_nvcc), times, strict=True):
                unique = f"k{os.urandom(4).hex()}"  # No cache has seen a kernel of this name.
                base = name.partition("<")[0]
                start = time.perf_counter()
                cubin = compiler(source.replace(base, unique), name.replace(base, unique))
                seconds.append(time.perf_counter() - start)
                assert unique.encode() in cubin
        ours, theirs = map(statistics.median, times)
        yield Row(f"Compiling a Tile {label}", ours, "nvcc -tilecubin", theirs, target=1.5)
