"""The target of a launch: a named architecture, the local GPU or the interpreter."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax

from jaxkern._arch import HOPPER, INTERPRETER_ARCH, architecture, capability_of
from jaxkern._target import driver
from jaxkern._target.options import current


@dataclass(frozen=True, repr=False)
class Device:
    """The target that launches are compiled for and checked against. `jk.device()` gives it.

    Attributes:
        arch: Its architecture, such as "sm_90a". The interpreter's is "compute_80".

    Example:
        >>> with jk.options(arch="sm_90a"):
        ...     jk.device().arch
        'sm_90a'
    """

    arch: str
    is_local: bool = False
    """Whether it is this machine's GPU. If not, its figures are those of a typical card."""
    is_interpreter: bool = False
    """Whether it stands in because there is no GPU and no architecture was named."""

    @property
    def capability(self) -> int:
        """The compute capability as a number.

        Example:
            >>> with jk.options(arch="sm_90a"):
            ...     jk.device().capability
            90
        """
        return capability_of(self.arch)

    @property
    def multiprocessors(self) -> int:
        """How many multiprocessors it has.

        Example:
            >>> blocks = 2 * jk.device().multiprocessors  # for a grid-stride loop
        """
        if self.is_local:
            return driver.device_attribute("MULTIPROCESSOR_COUNT")
        return architecture(self.capability).multiprocessors

    @property
    def max_shared(self) -> int:
        """The bytes of shared memory that a block can have, with the opt-in.

        Example:
            >>> with jk.options(arch="sm_90a"):
            ...     jk.device().max_shared // 1024
            227
        """
        if self.is_local:
            return driver.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        return architecture(self.capability).shared_kib * 1024

    def __repr__(self) -> str:
        return (
            f"Device(arch={self.arch!r}, multiprocessors={self.multiprocessors}, "
            f"max_shared={self.max_shared})"
        )


def device() -> Device:
    """The target: the `arch` of `jk.options` if set, else the local GPU, else the interpreter.

    It has `.arch`, `.capability`, `.multiprocessors` and `.max_shared`. For a GPU that is not in
    this machine the figures are those of a typical card, and for the interpreter an A100's.

    Raises:
        ArgumentError: If a variable of `jk.options`, such as `JAXKERN_ARCH`, has a bad value.

    Example:
        >>> with jk.options(arch="sm_90a"):
        ...     jk.device()
        Device(arch='sm_90a', multiprocessors=..., max_shared=232448)
    """
    named, local = current().arch, local_arch()
    if named is not None:
        return Device(named, local is not None and capability_of(local) == capability_of(named))
    return Device(local, is_local=True) if local else Device(INTERPRETER_ARCH, is_interpreter=True)


@functools.cache
def local_arch() -> str | None:
    """That of this machine's GPU, if JAX has one."""
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, gpu.compute_capability.split("."))
    return f"sm_{major}{minor}{'a' if major * 10 >= HOPPER else ''}"
