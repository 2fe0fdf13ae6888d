"""Remembers how a call was bound, so that the next one like it only looks up and dispatches.

A call is split into its arrays, its numbers, and a key for all else that binding reads. It is
remembered only after it has passed every check, and only if its operands were its own arrays or
constants. All else is bound anew, so the errors come from one place.
"""

from __future__ import annotations

import dataclasses
import enum
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._arguments.markers import Const, InOut, Out, TensorMap
from jaxkern._launch.changing import Cell, Trail
from jaxkern._launch.repeats import Tally
from jaxkern._types import MOST_NESTING

_FORMATS = {"float32": "f", "float64": "d", "bool": "?"} | {
    f"{sign}int{bits}": letter.upper() if sign else letter
    for sign in ("", "u")
    for bits, letter in zip((8, 16, 32, 64), "bhiq", strict=True)
}
_NUMBERS = {int, float, bool, np.float16, *(np.dtype(name).type for name in _FORMATS)}
_BYTE = np.dtype(np.uint8)

_array_types: set[type] = set()  # JAX's, which join as they are met: `isinstance` is slow.


class Unkeyed(Exception):
    """A call holds something of which only binding knows what matters."""


def split(
    args: Sequence[Any], named: Sequence[Mapping[str, Any]], key: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The call's arrays and numbers. The rest of it is added to `key`."""
    arrays: list[Any] = []
    numbers: list[Any] = []
    for value in args:  # The common cases are spelled out, since this runs at every eager call.
        kind = type(value)
        if kind in _array_types:
            key += kind, value.aval
            arrays.append(value)
        elif kind is Out and value.fill is None:
            key += kind, value.shape, value.dtype, value.returned, type(None)
        elif kind is InOut and type(array := value.array) in _array_types:
            key += kind, type(array), array.aval
            arrays.append(array)
        elif kind is int or (kind is float and value):
            key.append(kind)
            numbers.append(value)
        else:
            _add(value, (), key, arrays, numbers, [])
    for values in named:
        _add(values, (), key, arrays, numbers, [])
    return arrays, numbers


def _add(
    value: Any, trail: Trail, key: list[Any], arrays: list[Any], numbers: list[Any], trails: Any
) -> None:
    kind = type(value)
    key.append(kind)
    if kind in _NUMBERS:
        if not value and kind is not int:
            key.append(str(value))  # -0.0 equals 0.0.
        numbers.append(value)
        trails.append(trail)
    elif kind in _array_types or isinstance(value, jax.Array):
        if not hasattr(value, "aval"):
            raise Unkeyed
        _array_types.add(kind)
        key.append(value.aval)
        arrays.append(value)
    elif kind is np.ndarray:
        key += value.shape, value.dtype.str, value.dtype
        arrays.append(value)
    elif kind is complex:
        key.append(str(value))
    elif isinstance(value, enum.Enum):
        key.append(value)
    elif value is not None:
        if len(trail) > MOST_NESTING:
            raise Unkeyed
        for name, item in _members(value, key):
            _add(item, (*trail, name), key, arrays, numbers, trails)


def _members(value: Any, key: list[Any]) -> list[tuple[Any, Any]]:
    """What a marker or a container holds, by name or index. The rest of it is added to `key`."""
    kind = type(value)
    if kind is Out:
        key += value.shape, value.dtype, value.returned
        return [("", value.fill)]
    if kind is InOut or kind is Const:
        return [("", value.array)]
    if kind is TensorMap:
        key += value.box, value.swizzle
        return [("", value.buffer)]
    if hasattr(kind, "__jax_array__"):
        raise Unkeyed
    if kind is dict:
        members = list(value.items())
    elif kind is list or isinstance(value, tuple):
        members = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(kind):
        members = [(each.name, getattr(value, each.name)) for each in dataclasses.fields(value)]
    else:
        raise Unkeyed
    key.append(tuple([name for name, _ in members]))
    return members


@dataclasses.dataclass(eq=False, repr=False, slots=True)  # Slots are read sooner than a tuple.
class Route:
    """The way from a call's arrays to its result."""

    run: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]] | None  # among the arrays and then the constants
    constants: list[Any]
    finish: Callable[[Sequence[Any]], Any]
    check: Callable[[], None] | None  # of what depends on more than the call
    tally: Tally


def picking(
    arrays: Sequence[Any], operands: Sequence[Any], is_ordered: bool
) -> tuple[Callable[[list[Any]], Sequence[Any]] | None, list[Any]]:
    """A route's `pick` and `constants`. `is_ordered` says that binding kept the arrays' order."""
    places: dict[int, list[int]] = {}
    for index, array in enumerate(arrays):
        places.setdefault(id(array), []).append(index)
    if len(places) < len(arrays) and not is_ordered:
        raise Unkeyed  # One array is given twice, so its places cannot be told apart.
    order: list[int] = []
    constants: list[Any] = []
    for operand in operands:
        if places.get(id(operand)):
            order.append(places[id(operand)].pop(0))
        elif type(operand) is np.ndarray:
            order.append(len(arrays) + len(constants))
            constants.append(operand)
        else:
            raise Unkeyed
    if any(places.values()):  # Binding has read an array's values, or made another from it.
        raise Unkeyed
    return (None if order == sorted(order) else operator.itemgetter(*order)), constants


def finishing(results: Sequence[Any], returned: Any) -> Callable[[Sequence[Any]], Any]:
    """A route's `finish`, given what a call made of its results."""
    if returned is None:
        return lambda results: None
    indices = [i for i, result in enumerate(results) if result is not None]
    outputs = returned if isinstance(returned, tuple) else (returned,)
    if [id(results[i]) for i in indices] != [id(output) for output in outputs]:
        raise Unkeyed
    return operator.itemgetter(*indices)


class Packer:
    """Writes a call's changing numbers as binding would, if they are ordinary ones."""

    def __init__(self, cells: Sequence[Cell], trails: Sequence[Trail], numbers: list[Any]) -> None:
        places = {trail: index for index, trail in enumerate(trails)}
        if not all(cell.trail in places for cell in cells):
            raise Unkeyed
        changing = [places[cell.trail] for cell in cells]
        formats = [_format(cell, numbers[i]) for cell, i in zip(cells, changing, strict=True)]
        self._fixed = [(i, number) for i, number in enumerate(numbers) if i not in changing]
        self._changing = [(i, letter in "fd") for i, letter in zip(changing, formats, strict=True)]
        self._pack = struct.Struct("<" + "".join(formats)).pack

    def packed(self, numbers: list[Any]) -> np.ndarray | None:
        """The operand, or None if binding must look at the numbers."""
        for i, number in self._fixed:
            if numbers[i] != number:
                return None
        values = []
        try:
            for i, is_float in self._changing:
                number = numbers[i]
                if is_float:
                    number = number if type(number) is float else float(number)
                    # Outside this range it may be refused, or be rounded twice.
                    if not (1e-37 < number < 9e15 or -9e15 < number < -1e-37 or number == 0):
                        return None
                values.append(number)
            return np.frombuffer(self._pack(*values), _BYTE)
        except (struct.error, OverflowError):
            return None


def _format(cell: Cell, number: Any) -> str:
    dtype = cell.dtype if cell.is_declared else number.dtype.name
    is_truth = isinstance(number, bool | np.bool_)
    if dtype not in _FORMATS or (dtype == "bool") != is_truth:  # `struct` takes 2 for a bool.
        raise Unkeyed
    return _FORMATS[dtype]


def trails_of(
    args: Sequence[Any], kwargs: Mapping[str, Any], symbols: Mapping[str, Any], names: list[str]
) -> list[Trail]:
    """The trail of each number that `split` gives. `names` are those of the parameters."""
    trails: list[Trail] = []
    by_name = [(names.index(name), value) for name, value in kwargs.items()]
    for position, value in (*enumerate(args), *by_name, (-1, dict(symbols))):
        _add(value, (position,), [], [], [], trails)
    return trails


class Fork:
    """The routes of calls that differ only in their numbers."""

    __slots__ = ("by_numbers", "kept", "packing")

    def __init__(self, kept: object) -> None:
        self.kept = kept  # what the key holds by its address
        self.by_numbers: dict[tuple[Any, ...], Route] = {}
        self.packing: tuple[Packer, Route] | None = None  # for numbers that change

    def route(self, numbers: list[Any], arrays: list[Any]) -> Route | None:
        """The route for these numbers, if there is one. Its constants are added to `arrays`."""
        if route := self.by_numbers.get(tuple(numbers)):
            arrays += route.constants
        elif self.packing and (packed := self.packing[0].packed(numbers)) is not None:
            route = self.packing[1]
            arrays += route.constants
            arrays[-1] = packed
        return route
