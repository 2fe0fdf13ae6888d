"""The one table of GPU architectures and their limits."""

from __future__ import annotations

from typing import NamedTuple

INTERPRETER_ARCH = "compute_80"
"""The target whose PTX the CPU backend runs."""

HOPPER = 90
"""The first compute capability with clusters, tensor maps, and targets with the suffix a."""

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
DEFAULT_SHARED = 48 * 1024  # the bytes that a block can have without the opt-in
REGISTERS = 65536  # of a block
ALWAYS_FITS = 256
"""A block of so many threads fits in the register file, however many each one uses."""

ONE_WAVE = 2**18
"""About as many threads as an H100 runs at once."""


class Architecture(NamedTuple):
    """What is known of one compute capability."""

    shared_kib: int  # the most shared memory of a block
    multiprocessors: int  # of a typical card
    is_tegra: bool = False  # Its cubins run on no other GPU.
    is_late: bool = False  # It is newer than a compiler that knows higher numbers may be.


_ARCHITECTURES = {
    0: Architecture(48, 56),
    53: Architecture(48, 56, is_tegra=True),
    62: Architecture(48, 56, is_tegra=True),
    70: Architecture(96, 80),
    72: Architecture(96, 80, is_tegra=True),
    75: Architecture(64, 40),
    80: Architecture(163, 108),
    86: Architecture(99, 84),
    87: Architecture(163, 16, is_tegra=True),
    88: Architecture(99, 12, is_tegra=True, is_late=True),
    89: Architecture(99, 142),
    90: Architecture(227, 132),
    100: Architecture(227, 148),
    101: Architecture(227, 148, is_tegra=True),
    103: Architecture(227, 148, is_late=True),
    110: Architecture(227, 20, is_tegra=True, is_late=True),
    120: Architecture(99, 170),
    121: Architecture(99, 48, is_late=True),
}
MOST_SHARED = max(each.shared_kib for each in _ARCHITECTURES.values()) * 1024


def architecture(capability: int) -> Architecture:
    """Its row, or for one that has none the figures of the nearest below it."""
    nearest = _ARCHITECTURES[max(known for known in _ARCHITECTURES if known <= capability)]
    return _ARCHITECTURES.get(capability, Architecture(*nearest[:2]))


def capability_of(arch: str) -> int:
    """The compute capability of an architecture, such as 90 for "sm_90a"."""
    return int("".join(filter(str.isdigit, arch)))


def real_arch(arch: str) -> str:
    """The architecture whose machine code stands for `arch`: the driver is given only cubins."""
    return arch.replace("compute_", "sm_")
