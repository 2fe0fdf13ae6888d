"""What cuFFT can do, here or on an unknown machine, and why it failed."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from jaxkern._call import registry
from jaxkern._errors import ToolchainError
from jaxkern._target import driver
from jaxkern._toolchain import toolkit
from jaxkern.fft._spec import Spec

_UNSUPPORTED = (0x8, 0xE, 0x10)  # the cufftResults INVALID_SIZE, NOT_IMPLEMENTED and NOT_SUPPORTED
_OUT_OF_MEMORY = 0x2
_LARGEST_RADIX = 127


class Unfusable(Exception):
    """cuFFT cannot run a transform with its callbacks. The text says why."""


class Needs(NamedTuple):
    """The work area of a plan, and whether it is one kernel, which keeps nothing in memory."""

    work_bytes: int
    single_pass: bool


def load() -> None:
    """Brings cuFFT into the process. The handler calls this where JAX has not done so."""
    from cuda import pathfinder

    try:
        pathfinder.load_nvidia_dynamic_lib("cufft")
    except (RuntimeError, OSError) as error:
        raise ToolchainError(
            f"jk.fft needs cuFFT, which did not load: {error}\n"
            f"  Install it with JAX's GPU plugin, by {toolkit.GPU_EXTRAS}."
        ) from None


def version() -> int:
    """cuFFT's version, such as 12000."""
    try:
        return registry.native().cufft_version()
    except RuntimeError as error:
        raise ToolchainError(str(error)) from None


def has_large_factor(length: int) -> bool:
    for factor in range(2, _LARGEST_RADIX + 1):
        while length % factor == 0:
            length //= factor
    return length > 1


def check_lengths(spec: Spec, has_load: bool, has_store: bool, cufft: int | None) -> None:
    """Raises `Unfusable` for what that version of cuFFT, or else any, refuses or gets wrong."""
    awkward = [length for length in spec.lengths if has_large_factor(length)]
    if not awkward:
        return
    reason = f"the length {awkward[-1]} has a prime factor above {_LARGEST_RADIX}"
    if cufft is None:
        raise Unfusable(f"{reason}, which not every cuFFT takes with callbacks")
    last = spec.lengths[-1]
    on_real_side = (spec.from_real and has_load) or (spec.to_real and has_store)
    is_long = last * spec.real_dtype.itemsize >= 32768
    if cufft // 100 == 123 and on_real_side and is_long and last % 2 == 0 and last in awkward:
        raise Unfusable(f"{reason}, for which cuFFT 12.3 gives wrong values with callbacks")


def try_plan(recipe: bytes) -> Needs:
    """Makes the plan on the default GPU, which also fills the driver's cache of linked code."""
    try:
        with driver.default_context():
            status, meaning, *needs = registry.native().try_fft_plan(recipe)
    except RuntimeError as error:
        raise ToolchainError(f"jk.fft could not make a plan: {error}") from None
    if status in _UNSUPPORTED:
        raise Unfusable(
            "cuFFT refuses these lengths with callbacks. It takes those whose prime factors are "
            f"at most {_LARGEST_RADIX}"
        )
    if status == _OUT_OF_MEMORY:
        raise ToolchainError(meaning)
    if status:
        check_linker(toolkit.nvrtc().version, linker_version())
        raise Unfusable(f"cuFFT could not link them (cufftResult {status})")
    return Needs(*needs)


def check_linker(compiler: tuple[int, int], linker: tuple[int, int] | None) -> None:
    """Raises unless that version of nvJitLink reads the IR of that version of NVRTC."""
    if linker is None or linker[0] != compiler[0] or linker < compiler:
        found = "found no nvJitLink" if linker is None else "has nvJitLink {}.{}".format(*linker)
        wanted = f"nvidia-nvjitlink{'-cu12' * (compiler[0] == 12)}>={compiler[0]}.{compiler[1]}"
        raise ToolchainError(
            f"cuFFT cannot link callbacks that NVRTC {compiler[0]}.{compiler[1]} compiled: it "
            f"{found}, and needs one of CUDA {compiler[0]} that is no older than NVRTC.\n"
            f"  Run: pip install '{wanted},<{compiler[0] + 1}' 'jax[cuda{compiler[0]}]'"
        )


def linker_version() -> tuple[int, int] | None:
    """That of the nvJitLink which cuFFT uses, whose CUDA version is one more than its own."""
    major, minor = ctypes.c_uint(), ctypes.c_uint()
    try:
        library = ctypes.CDLL(f"libnvJitLink.so.{version() // 1000 + 1}")
        library.nvJitLinkVersion(ctypes.byref(major), ctypes.byref(minor))
    except (OSError, AttributeError):
        return None
    return major.value, minor.value
