"""Checks that PTX assembles to the same machine code once it is parsed and printed.

A kernel of a .cu file is compiled for each target, a template with `float` for its first parameter.
PTX, from a file or from the kernel cache, is assembled for each target that accepts it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

import machine_code

import jaxkern as jk
from jaxkern._compile import storage
from jaxkern._toolchain import cache
from jaxkern._toolchain.ptxas import assemble


class Outcome(NamedTuple):
    kernel: str
    arch: str
    differences: list[str] | None  # None if the original gives no machine code for `arch`


def compare(kernel: str, ptx: str | None, arch: str) -> Outcome:
    try:
        assemble(ptx or "", arch)
    except jk.Error:
        return Outcome(kernel, arch, None)
    try:
        return Outcome(kernel, arch, machine_code.differences(ptx, arch))
    except jk.Error as error:
        return Outcome(kernel, arch, [str(error)])


def check_ptx(name: str, ptx: str) -> list[Outcome]:
    return [compare(name, ptx, arch) for arch in machine_code.ARCHES]


def ptx_for(kernel: jk.Kernel, arch: str) -> str | None:
    with jk.options(arch=arch.replace("sm", "compute")):
        with contextlib.suppress(jk.Error):
            return kernel.ptx
        with contextlib.suppress(jk.Error):
            return kernel[float].ptx
    return None


def check_file(path: Path, include_dirs: list[Path]) -> list[Outcome]:
    if path.suffix == ".ptx":
        return check_ptx(str(path), path.read_text(errors="replace"))
    try:
        module = jk.Module.from_file(path, include_dirs=include_dirs)
        functions = {name: getattr(module, name) for name in dir(module)}
    except jk.Error as error:
        print(f"Skipped {path}: {error}", flush=True)
        return []
    return [
        compare(f"{path}: {name}", ptx_for(function, arch), arch)
        for name, function in functions.items()
        if isinstance(function, jk.Kernel)
        for arch in machine_code.ARCHES
    ]


def files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        yield from sorted([*path.rglob("*.cu"), *path.rglob("*.ptx")]) if path.is_dir() else [path]


def cached_ptx() -> dict[str, str]:
    """Each distinct PTX text in the cache, with the name of an entry that holds it."""
    found = {}
    for name in (os.path.basename(entry.path) for entry in cache.entries()):
        if name.endswith(".kernel") and (data := cache.load(name)):
            found[storage.loads(data).ptx] = name
    return {ptx: name for ptx, name in found.items() if ptx}


def report(outcomes: Iterator[Outcome]) -> bool:
    """Prints the differences and the counts. Says whether anything was compared and all agreed."""
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    compared = set()
    for kernel, arch, differences in outcomes:
        if differences is None:
            counts[arch, "not built"] += 1
            continue
        compared.add(kernel)
        counts[arch, "different" if differences else "same"] += 1
        if differences:
            print(f"{kernel} differs for {arch}: {', '.join(differences)}", flush=True)
    print(f"Compared {len(compared)} kernels.")
    for arch in machine_code.ARCHES:
        words = (f"{counts[arch, word]} {word}" for word in ("same", "different", "not built"))
        print(f"{arch}: {', '.join(words)}")
    return bool(compared) and not any(counts[arch, "different"] for arch in machine_code.ARCHES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", help=".cu and .ptx files, or their folders")
    parser.add_argument(
        "--cache", action="store_true", help="the kernels that the tests left in JAXKERN_CACHE_DIR"
    )
    parser.add_argument("-I", type=Path, action="append", default=[], help="a folder of headers")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    arguments = parser.parse_intermixed_args()
    if arguments.workers < 1 or not (arguments.paths or arguments.cache):
        parser.error("give files, folders or --cache, and at least one worker")
    if missing := [str(path) for path in arguments.paths if not path.exists()]:
        parser.error(f"there is no {', '.join(missing)}")

    cached = cached_ptx() if arguments.cache else {}
    context = multiprocessing.get_context("spawn")  # JAX does not survive a fork.
    with ProcessPoolExecutor(arguments.workers, context) as pool:
        results = itertools.chain(
            pool.map(check_ptx, cached.values(), cached),
            pool.map(check_file, files(arguments.paths), itertools.repeat(arguments.I)),
        )
        sys.exit(not report(itertools.chain.from_iterable(results)))


if __name__ == "__main__":
    main()
