"""Keeps an eager launch from compiling again for each new number.

A launch's numbers are part of its program, which costs nothing until one of them changes. From
then on, that one travels in a buffer and the kernel loads it, as it does a traced scalar. The
buffer holds the very bytes that the parameter would, so a double needs no `jax_enable_x64`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxkern._arguments.binding import Buffer, Role, Scalar
from jaxkern._launch.launch import Launch
from jaxkern._types import CType, Kind

MOST_NUMBERS = 32
"""Each takes registers, and a step in every load whose index the kernel computes."""

_PARAMETER_BYTES = 4096 - 512  # What every GPU takes, less what vmap and checks may add.
_UNANALYSED = ("float32", "float64", "complex64", "complex128")

Trail = tuple[int | str, ...]
"""The way to a value: its parameter's position, and then names of fields and indices."""


class Cell(NamedTuple):
    """The place of one number among a launch's parameters."""

    trail: Trail
    parameter: int
    offset: int
    size: int
    dtype: str
    is_declared: bool = True  # If not, `dtype` only has the right size.

    def read(self, parameters: tuple[bytes, ...]) -> bytes:
        return parameters[self.parameter][self.offset : self.offset + self.size]


class History:
    """What has changed so far among launches that differ in their numbers alone."""

    def __init__(self) -> None:
        self.first: tuple[bytes, ...] | None = None
        self.first_fills: object = None
        self.cells: frozenset[Cell] = frozenset()
        self.is_rewritable = True

    def keeps_fills(self, fills: object) -> bool:
        """Whether these may be constants of the program, as the first ones are."""
        if self.first_fills is None:
            self.first_fills = fills
        return fills == self.first_fills

    def changing(self, launch: Launch, only_floats: bool) -> list[Cell]:
        """The numbers to send in a buffer, the widest first so that each is aligned there."""
        parameters = launch.binding.parameters
        first = self.first = self.first or parameters
        # A rewritten kernel may take more registers, and then not be resident all at once.
        is_possible = launch.compiled.ptx is not None and not launch.geometry.cooperative
        if parameters == first or not (is_possible and self.is_rewritable):
            return []
        changed = {
            cell
            for i, parameter in enumerate(launch.compiled.signature)
            for cell in _changed(parameter.ctype, (i,), 0, first[i], parameters[i])
            if cell.dtype in _UNANALYSED or not only_floats
        }
        cells = self.cells | changed
        size = sum(len(data) + 8 for data in parameters) + 8 * len(cells)
        if len(cells) <= MOST_NUMBERS and size <= _PARAMETER_BYTES:
            self.cells = cells
        return sorted(self.cells, key=lambda cell: (-cell.size, cell.parameter, cell.offset))


def without_numbers(launch: Launch) -> Launch:
    """What the launches of one history have in common."""
    return dataclasses.replace(launch, binding=dataclasses.replace(launch.binding, parameters=()))


def loading(launch: Launch, cells: list[Cell]) -> tuple[Launch, np.ndarray]:
    """The launch that loads those numbers from one more operand, and that operand."""
    binding, data = launch.binding, b""
    parameters, scalars = [bytearray(each) for each in binding.parameters], list(binding.scalars)
    for cell in cells:
        place = cell.parameter, cell.dtype, cell.offset
        scalars.append(Scalar(len(binding.buffers), *place, start=len(data)))
        data += cell.read(binding.parameters)
        parameters[cell.parameter][cell.offset : cell.offset + cell.size] = bytes(cell.size)
    array = np.frombuffer(data, np.uint8)
    buffer = Buffer("changing numbers", Role.INPUT, array.shape, array.dtype, True)
    binding = dataclasses.replace(
        binding,
        parameters=tuple(map(bytes, parameters)),
        buffers=(*binding.buffers, buffer),
        scalars=tuple(scalars),
    )
    return dataclasses.replace(launch, binding=binding), array


def _changed(ctype: CType, trail: Trail, offset: int, old: bytes, new: bytes) -> Iterator[Cell]:
    """The numbers that differ. Bit-fields and bytes of no type stay part of the program."""
    size, parameter = ctype.size, int(trail[0])
    if old[offset : offset + size] == new[offset : offset + size]:
        return
    if ctype.kind is Kind.STRUCT:
        end = 0
        for field in sorted(ctype.fields, key=lambda each: (each.offset, -each.ctype.size)):
            if field.name in ("sizes_", "strides_"):
                continue  # Binding checks an accessor's against its array, and derives the others.
            if not field.width and field.offset >= end:  # Of a union, the widest member.
                end = field.offset + field.ctype.size
                inner = (*trail, field.name)
                yield from _changed(field.ctype, inner, offset + field.offset, old, new)
    elif ctype.kind in (Kind.VECTOR, Kind.ARRAY) and (element := ctype.element):
        for i in range(ctype.count):
            yield from _changed(element, (*trail, i), offset + i * element.size, old, new)
    elif ctype.kind is Kind.OPAQUE and size in (1, 2, 4, 8):
        yield Cell(trail, parameter, offset, size, f"uint{8 * size}", is_declared=False)
    elif ctype.kind in (Kind.SCALAR, Kind.CHAR, Kind.ENUM) and ctype.dtype:
        yield Cell(trail, parameter, offset, size, ctype.dtype)
