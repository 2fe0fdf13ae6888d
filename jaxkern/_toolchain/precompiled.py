"""Precompiles CUDA's heavy headers, which take a hundred times longer than a kernel.

NVRTC's precompiled headers serve only the process that made them. Each is an unlinked file, so
no other process sees it and none is left behind.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterable

from jaxkern._toolchain import nvrtc

_MAX_FILES = 4  # Each has up to 300 MB.
_HEAP_BYTES = 1 << 30  # Address space, of which only the part in use costs memory.

_lock = threading.Lock()
_files: dict[Hashable, int] = {}  # descriptors, the one used longest ago first
_has_heap = False


def heavy_headers(included: Iterable[str]) -> list[str]:
    """What to precompile for a source with these includes: little, so that many sources share it.

    Nearly all of CUB's time goes to what each of its headers includes.
    """
    headers = sorted(included)
    heavy = []
    if any(h.startswith("cub/") or h == "jaxkern/cub_legacy.h" for h in headers):
        heavy.append("cub/block/block_reduce.cuh")
    if any(h.startswith("cooperative_groups") for h in headers):
        heavy.append("cooperative_groups.h")
    if not heavy and any("complex" in h and "torch" not in h for h in headers):
        heavy.append("cuda/std/complex")
    if not heavy and any(h.startswith("cuda/") for h in headers):
        heavy.append("cuda/std/type_traits")
    return heavy


def run(key: Hashable, compile_with: Callable[[list[str]], nvrtc.Attempt]) -> nvrtc.Attempt:
    """Compiles with the options that use, or make, the header that `key` stands for."""
    # All precompiled headers share one heap. Other threads do better in parallel than waiting.
    if _lock.acquire(blocking=False):
        try:
            with contextlib.suppress(OSError):
                result = _use(key, compile_with) if key in _files else _make(key, compile_with)
                if result.ok or "atastrophic" not in result.log:  # The disk may be full.
                    return result
        finally:
            _lock.release()
    return compile_with([])


def _use(key: Hashable, compile_with: Callable[[list[str]], nvrtc.Attempt]) -> nvrtc.Attempt:
    _files[key] = _files.pop(key)
    result = compile_with([f"--use-pch=/proc/self/fd/{_files[key]}"])
    if "using precompiled header" not in result.log:
        os.close(_files.pop(key))
    return result


def _make(key: Hashable, compile_with: Callable[[list[str]], nvrtc.Attempt]) -> nvrtc.Attempt:
    global _has_heap
    if not _has_heap:
        nvrtc.set_precompiled_heap(_HEAP_BYTES)
        _has_heap = True
    if len(_files) >= _MAX_FILES:
        os.close(_files.pop(next(iter(_files))))
    with tempfile.TemporaryDirectory(prefix="jaxkern-") as folder:
        path = os.path.join(folder, "headers.pch")
        result = compile_with([f"--create-pch={path}"])
        with contextlib.suppress(FileNotFoundError):
            _files[key] = os.open(path, os.O_RDONLY)
    return result
