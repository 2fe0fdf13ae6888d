"""The target of a launch: a named architecture, the local GPU or the interpreter."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import jax

from jaxkern._compile.base import INTERPRETER_ARCH, capability_of
from jaxkern._launch import driver
from jaxkern._launch.options import current

# By compute capability: the most shared memory of a block in KiB, and the multiprocessors of a
# typical card. A capability that is not here counts as the nearest one below it.
_CARDS = {
    0: (48, 56),
    70: (96, 80),
    75: (64, 40),
    80: (163, 108),
    86: (99, 84),
    87: (163, 16),
    88: (99, 12),
    89: (99, 142),
    90: (227, 132),
    100: (227, 148),
    110: (227, 20),
    120: (99, 170),
    121: (99, 48),
}
MOST_SHARED = max(card[0] for card in _CARDS.values()) * 1024


@dataclass(frozen=True, repr=False)
class Device:
    """The target that launches are compiled for and checked against."""

    arch: str
    is_local: bool = False
    """Whether it is this machine's GPU. If not, its figures are those of a typical card."""
    is_interpreter: bool = False
    """Whether it stands in because there is no GPU and no architecture was named."""

    @property
    def capability(self) -> int:
        """The compute capability as a number, such as 90."""
        return capability_of(self.arch)

    @property
    def multiprocessors(self) -> int:
        if self.is_local:
            return driver.device_attribute("MULTIPROCESSOR_COUNT")
        return self._card()[1]

    @property
    def max_shared(self) -> int:
        """The bytes of shared memory that a block can have, with the opt-in."""
        if self.is_local:
            return driver.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        return self._card()[0] * 1024

    def _card(self) -> tuple[int, int]:
        return _CARDS[max(known for known in _CARDS if known <= self.capability)]

    def __repr__(self) -> str:
        return (
            f"Device(arch={self.arch!r}, multiprocessors={self.multiprocessors}, "
            f"max_shared={self.max_shared})"
        )


def device() -> Device:
    """The target: the `arch` of `jk.options` if set, else the local GPU, else the interpreter."""
    named, local = current().arch, local_arch()
    if named is not None:
        return Device(named, local is not None and capability_of(local) == capability_of(named))
    return Device(local, is_local=True) if local else Device(INTERPRETER_ARCH, is_interpreter=True)


def real_arch(arch: str) -> str:
    """The architecture whose machine code stands for `arch`: the driver is given only cubins."""
    return arch.replace("compute_", "sm_")


@functools.cache
def local_arch() -> str | None:
    """That of this machine's GPU, if JAX has one."""
    try:
        gpu = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    major, minor = map(int, gpu.compute_capability.split("."))
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
