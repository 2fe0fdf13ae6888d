"""What a call's arguments become: bytes for the parameters, and buffers whose addresses go in."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    SCRATCH = "scratch"


@dataclass(frozen=True)
class Buffer:
    """One example's array. It is an operand if `initialised`, and a result unless an input."""

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: np.dtype
    initialised: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Slot(NamedTuple):
    """A place in a parameter that receives a buffer's address."""

    buffer: int
    parameter: int
    offset: int


class Scalar(NamedTuple):
    """A number in a parameter, which the device reads from a buffer and converts to `dtype`.

    With a `start`, the buffer is only bytes, and holds the number as a `dtype` from that one on.
    """

    buffer: int
    parameter: int
    dtype: str
    offset: int
    start: int | None = None


class Symbol(NamedTuple):
    """A module variable that receives a copy of a buffer."""

    buffer: int
    symbol: str


class Descriptor(NamedTuple):
    """A place that receives a TMA descriptor. Sizes are innermost first; enums are the driver's."""

    slot: Slot
    data_type: int
    swizzle: int
    dims: tuple[int, ...]
    box: tuple[int, ...]


@dataclass(frozen=True)
class Binding:
    """All that is static about the arguments of a call."""

    parameters: tuple[bytes, ...]
    buffers: tuple[Buffer, ...]
    slots: tuple[Slot, ...]
    scalars: tuple[Scalar, ...]
    symbols: tuple[Symbol, ...]
    descriptors: tuple[Descriptor, ...]

    @property
    def operands(self) -> list[int]:
        """The buffer of each operand."""
        return [i for i, buffer in enumerate(self.buffers) if buffer.initialised]

    @property
    def results(self) -> list[int]:
        """The buffer of each result."""
        return [i for i, buffer in enumerate(self.buffers) if buffer.role is not Role.INPUT]

    @property
    def scalar_loads(self) -> list[tuple[int, str, str, int, int]]:
        """The fields of a `TracedScalar` for each scalar."""
        return [
            (x.parameter, self.buffers[x.buffer].dtype.name, x.dtype, x.offset, 0)
            if x.start is None
            else (x.parameter, x.dtype, x.dtype, x.offset, x.start)
            for x in self.scalars
        ]

    @property
    def returns_nothing(self) -> bool:
        return all(buffer.role is not Role.OUTPUT for buffer in self.buffers)
