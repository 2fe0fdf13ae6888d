"""Finds NVRTC, and the headers and programs that match it, without loading anything."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxkern._arch import architecture
from jaxkern._errors import ToolchainError
from jaxkern._toolchain import fingerprints

_CUDA12_WHEELS = ("cuda_nvrtc", "cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand")
_CUDA12 = "install jaxkern with its extra `cuda12`, in a fresh environment"

GPU_EXTRAS = (
    "jaxkern's extra `cuda13`, or `cuda12` for a driver older than 580 or a GPU older than sm_75"
)
"""What brings JAX's GPU plugin and CUDA's libraries."""


class Nvrtc(NamedTuple):
    """The library at `path`. `identity` tells its builds apart, wherever they are installed."""

    path: str
    builtins: tuple[str, ...]
    version: tuple[int, int]
    identity: str


class Headers(NamedTuple):
    """Folders to search, and the wheels whose headers none of them has."""

    folders: tuple[str, ...]
    missing: tuple[str, ...]
    identity: str

    @property
    def version(self) -> tuple[int, int] | None:
        """The CUDA version of the runtime's headers, if they are there."""
        return next(filter(None, map(_runtime_version, self.folders)), None)


@functools.cache
def major_version() -> int:
    """The CUDA version of the installed bindings, which all else must have."""
    try:
        from cuda.bindings import __version__
    except ImportError as error:
        raise ToolchainError(
            f"Cannot import cuda.bindings ({error}). Run: pip install cuda-bindings"
        ) from error
    return int(__version__.partition(".")[0])


def wheel(component: str) -> str:
    """The name to give pip for a component such as "nvrtc"."""
    major = major_version()
    return (
        f"nvidia-cuda-{component}-cu12" if major == 12 else f"'nvidia-cuda-{component}=={major}.*'"
    )


def advise_on_target(capability: int, known: Sequence[int]) -> str:
    """What to do about a compute capability that a compiler for the `known` ones has refused."""
    text = f"CUDA {major_version()} here compiles for {', '.join(f'sm_{n}' for n in known)}."
    if 50 <= capability < 75 and major_version() > 12:
        return f"{text} For older GPUs, such as a V100, {_CUDA12}."
    if capability > max(known) or (architecture(capability).is_late and capability not in known):
        return f"{text} {advise_upgrade()}"
    return f"{text} Only sm_90 and later take the suffix a, and sm_100 and later f."


def advise_upgrade() -> str:
    """How to get newer compilers. CUDA 12 ended with 12.9."""
    if major_version() == 12 and nvrtc().version >= (12, 9):
        return "That needs CUDA 13: install jaxkern afresh, without its extra `cuda12`."
    return f"Run: pip install --upgrade {' '.join(map(wheel, ('nvrtc', 'nvcc', 'runtime')))}"


@functools.cache
def roots() -> tuple[str, ...]:
    """The folders that may hold parts of a toolkit: wheels first, then the system's."""
    major = major_version()
    names = _CUDA12_WHEELS if major == 12 else (f"cu{major}",)
    folders = [os.path.join(entry, "nvidia", name) for entry in sys.path for name in names]
    system = [os.environ.get(name) for name in ("CUDA_PATH", "CUDA_HOME", "CONDA_PREFIX")]
    for folder in (*filter(None, system), f"/usr/local/cuda-{major}", "/usr/local/cuda"):
        folders += [
            folder,
            *(f"{folder}/targets/{cpu}-linux" for cpu in (os.uname().machine, "sbsa")),
        ]
    return tuple(dict.fromkeys(os.path.abspath(f) for f in folders if os.path.isdir(f)))


@functools.cache
def nvrtc() -> Nvrtc:
    """The first NVRTC of the right major version."""
    name = f"libnvrtc.so.{major_version()}"
    paths = (os.path.join(root, lib, name) for root in roots() for lib in ("lib", "lib64"))
    path = next(filter(os.path.isfile, paths), None) or _ask_pathfinder(name)
    folder = os.path.dirname(path)
    pattern = rf"libnvrtc-builtins\.so\.{major_version()}\.(\d+)"
    minors = {int(m[1]): m[0] for file in os.listdir(folder) if (m := re.match(pattern, file))}
    version = (major_version(), max(minors, default=0))
    builtins = tuple(os.path.join(folder, minors[minor]) for minor in sorted(minors)[-1:])
    builds = [fingerprints.of_binary(each) for each in (path, *builtins)]
    return Nvrtc(path, builtins, version, f"{version} {builds}")


def _ask_pathfinder(name: str) -> str:
    from cuda import pathfinder

    with contextlib.suppress(RuntimeError, OSError):
        path = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        if path and os.path.basename(path).startswith(name):
            return path
    raise ToolchainError(
        f"NVRTC, the CUDA compiler, was not found: looked for {name} in {_searched()} and on the "
        f"library path. Run: pip install {wheel('nvrtc')}, or set CUDA_HOME to a toolkit."
    )


def _searched() -> str:
    return ", ".join(roots()) or "the installed wheels, CUDA_HOME and /usr/local/cuda"


@functools.cache
def _matching_roots() -> list[str]:
    """The roots of NVRTC's major version: first those of its very version, complete ones ahead."""
    major, minor = nvrtc().version
    ranks = {}
    for root in (*roots(), os.path.dirname(os.path.dirname(nvrtc().path))):
        version = _runtime_version(root + "/include") or (major, minor)
        if version[0] == major:
            partial = major > 12 and not os.path.isdir(root + "/include/crt")
            ranks[root] = (version[1] != minor, partial)
    return sorted(ranks, key=ranks.__getitem__)


def _runtime_version(folder: str) -> tuple[int, int] | None:
    stated = _macro(folder + "/cuda_runtime_api.h", "CUDART_VERSION")
    return (stated // 1000, stated % 1000 // 10) if stated else None


def _macro(path: str, name: str) -> int:
    with contextlib.suppress(OSError), open(path, encoding="utf-8", errors="replace") as stream:
        match = re.search(rf"#define\s+{name}\s+(\d+)", stream.read(1 << 14))
        return int(match[1]) if match else 0
    return 0


@functools.cache
def headers() -> Headers:
    """Where the runtime's headers, `crt/` and CCCL are."""
    markers = {"runtime": "cuda_fp16.h", "nvcc": "crt/mma.h", "cccl": "cuda/std/__cccl/version.h"}
    candidates = [
        root + tail for root in _matching_roots() for tail in ("/include", "/include/cccl")
    ]
    folders, missing = [], []
    identity: list[object] = []
    for component, marker in markers.items():
        folder = next((f for f in candidates if os.path.isfile(f"{f}/{marker}")), None)
        if folder is None:
            missing.append(wheel(component))
            continue
        folders.append(folder)
        identity += [
            fingerprints.of_binary(f"{folder}/{marker}"),
            _macro(f"{folder}/{marker}", "CCCL_VERSION"),
        ]
        identity += [_macro(f"{folder}/cuda_runtime_api.h", "CUDART_VERSION")]
    # cuRAND's are optional, and in a wheel of CUDA 12 they have a folder of their own.
    folders += [f for f in candidates if os.path.isfile(f"{f}/curand_kernel.h")][:1]
    return Headers(tuple(dict.fromkeys(folders)), tuple(missing), repr(identity))


def header_texts(*names: str) -> dict[str, str]:
    """The texts of those of CUDA's headers that are installed."""
    texts = {}
    for name in names:
        paths = (os.path.join(folder, name) for folder in headers().folders)
        if path := next(filter(os.path.isfile, paths), None):
            with open(path, encoding="utf-8", errors="replace") as stream:
                texts[name] = stream.read()
    return texts


def missing_header(name: str) -> ToolchainError | None:
    """The error for a header that was not found, if a part of the toolkit is not installed."""
    is_ours = re.match(r"cuda|cub/|thrust/|crt/|nv/|mma\.h|cooperative_groups|cuComplex", name)
    if not (is_ours and headers().missing):
        return None
    return ToolchainError(
        f"The CUDA {major_version()} header {name} was not found: looked in {_searched()}. "
        f"Run: pip install {' '.join(headers().missing)}, or set CUDA_HOME to a toolkit."
    )


@functools.cache
def program(name: str, component: str = "nvcc") -> str:
    """The path of a toolkit's program such as ptxas, which the wheel `component` installs."""
    for path in _programs(name):
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    raise ToolchainError(
        f"{name} of CUDA {major_version()} was not found: looked in {_searched()} and on PATH. "
        f"Run: pip install {wheel(component)}, or set CUDA_HOME to a toolkit."
    )


def _programs(name: str) -> Iterator[str]:
    yield from (os.path.join(root, "bin", name) for root in _matching_roots())
    yield from (os.path.join(folder, name) for folder in os.get_exec_path())
