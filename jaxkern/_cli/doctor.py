"""`jaxkern doctor`: what is installed and where, whether a launch works, and what to fix."""

from __future__ import annotations

import functools
import importlib.metadata
import platform
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxkern
from jaxkern._arch import HOPPER
from jaxkern._call import recording, registry
from jaxkern._errors import ToolchainError
from jaxkern._target import driver
from jaxkern._toolchain import cache, nvrtc, tile, toolkit
from jaxkern.fft import _library

_PACKAGES = ("jax", "jaxlib", "cuda-bindings", "pyelftools")
_SOURCE = """
__global__ void scale(const float* x, float a, float* y) { y[threadIdx.x] = a * x[threadIdx.x]; }
"""

Check = Callable[[], str]


def run() -> int:
    """Prints a line for each check. Having no GPU, or no optional part, is no problem."""
    problems = 0
    for name, check, is_needed in _checks():
        try:
            mark, text = "ok", check()
        except Exception as error:  # Any of them is a finding.
            is_problem = is_needed or not isinstance(error, ToolchainError)
            mark, text = "PROBLEM" if is_problem else "absent", str(error) or repr(error)
            problems += is_problem
        print(f"{mark:<8}{name:<15}{textwrap.indent(text, ' ' * 23).lstrip()}", flush=True)
    print(f"\nProblems to fix: {problems}" if problems else "\nNo problems found.")
    return int(problems > 0)


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _checks() -> Iterator[tuple[str, Check, bool]]:
    """The name of each, what runs it, and whether jaxkern needs it."""
    yield "jaxkern", lambda: f"{version('jaxkern')}, from {Path(jaxkern.__file__).parent}", True
    yield "Python", platform.python_version, True
    for package in _PACKAGES:
        yield package, functools.partial(_installed, package), True
    yield "extension", lambda: registry.native().__file__, True
    yield "NVRTC", lambda: "{0.version[0]}.{0.version[1]} at {0.path}".format(toolkit.nvrtc()), True
    yield "headers", _headers, True
    yield "ptxas", lambda: toolkit.program("ptxas"), True
    yield "Tile", tile.assembler, False
    yield "cuFFT", _cufft, False
    yield "driver", _driver, False
    yield "devices", _devices, True
    yield "CUDA graphs", _graphs, False
    yield "cache", _cache, True
    yield "test launch", _launch, True


def _installed(package: str) -> str:
    if (found := version(package)) == "not installed":
        raise ToolchainError(f"Not installed. Run: pip install {package}")
    return found


def _headers() -> str:
    if error := toolkit.missing_header("cuda_fp16.h, crt/mma.h or cuda/std/*"):
        raise error
    return ", ".join(toolkit.headers().folders)


def _cufft() -> str:
    try:
        _library.load()
    except ToolchainError:
        raise ToolchainError("jk.fft needs it on a GPU. It comes with JAX's GPU plugin.") from None
    return f"version {_library.version()}"


def _driver() -> str:
    try:
        number, count = driver.call("cuDriverGetVersion"), driver.call("cuDeviceGetCount")
    except ToolchainError:
        raise ToolchainError("No NVIDIA driver with a GPU: kernels run on the CPU.") from None
    text = f"CUDA {number // 1000}.{number % 1000 // 10}, GPUs: {count}"
    if number // 1000 < (needed := toolkit.major_version()):
        raise RuntimeError(
            f"{text}\nThe compiler is of CUDA {needed}. Upgrade the driver"
            + (", or install jaxkern's extra `cuda12`." if number // 1000 == 12 else ".")
        )
    if needed > 12 and (capability := _capability()) < 75:
        advice = toolkit.advise_on_target(capability, nvrtc.supported_architectures())
        raise RuntimeError(f"{text}\nThe GPU is sm_{capability}. {advice}")
    if jax.default_backend() != "gpu" and "cpu" not in (jax.config.jax_platforms or ""):
        raise RuntimeError(f"{text}\nJAX does not use them. Run: pip install 'jax[cuda{needed}]'")
    return text


def _capability() -> int:
    """That of the first GPU, which JAX may have failed to start."""
    major, minor = (
        driver.device_attribute(f"COMPUTE_CAPABILITY_{n}", 0) for n in ("MAJOR", "MINOR")
    )
    return 10 * major + minor


def _devices() -> str:
    devices = jax.local_devices()
    return f"{len(devices)} x {devices[0].device_kind}; the target is {jaxkern.device()}"


def _graphs() -> str:
    if jax.default_backend() != "gpu":
        raise ToolchainError("They need a GPU.")
    registry.register()
    if not recording.is_on():
        return f"XLA captures each launch, since {recording.obstacle() or 'it has no record stage'}"
    if jaxkern.device().capability < HOPPER:
        return "XLA's record stage, without dependent launch, which takes sm_90"
    return "XLA's record stage, with dependent launch"


def _cache() -> str:
    folder = cache.directory()
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ToolchainError(
            f"Cannot write to {folder} ({error.strerror}), so every process compiles anew.\n"
            "Set JAXKERN_CACHE_DIR to a folder that can be written."
        ) from None
    return f"{len(cache.entries())} entries in {folder}, of up to {cache.max_bytes():,} bytes"


def _launch() -> str:
    """A traced scalar under vmap, which on a GPU takes ptxas too."""
    scale = jaxkern.Module(_SOURCE).scale(1, 8)
    x, factors = np.arange(8, dtype=np.float32), np.array([2, 3], np.float32)
    y = jax.jit(jax.vmap(lambda a: scale(x, a, jaxkern.out(x))))(factors)
    if not np.array_equal(y, np.outer(factors, x)):
        raise RuntimeError(f"It gave {y} in place of {np.outer(factors, x)}. Please report this.")
    where = "GPU" if jax.default_backend() == "gpu" else "CPU's interpreter"
    return f"ran on the {where}, under jit and vmap"
