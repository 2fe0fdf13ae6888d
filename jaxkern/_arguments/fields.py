"""Reads the structure of a call: which value is for which parameter or field."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._arguments import arrays
from jaxkern._arguments.markers import Const, InOut, Out, TensorMap
from jaxkern._compile.base import ArrayHint, Hint, ScalarHint
from jaxkern._errors import ArgumentError
from jaxkern._types import MOST_NESTING, CType, Kind, Parameter

DEFAULT = object()
"""Stands for an argument that is left to the default of its declaration."""


def by_position(
    title: str, signature: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The value of each parameter, by position or by C++ name, or `DEFAULT`."""
    names = [parameter.name for parameter in signature]
    count = f"takes {len(names)} arguments, but got {len(args) + len(kwargs)}"
    if len(args) > len(names):
        raise ArgumentError(f"{title}\n  {count}.")
    for name in kwargs:
        if name not in names:
            known = ", ".join(filter(None, names)) or "not known: pass them by position"
            raise ArgumentError(f"{title}\n  has no parameter `{name}`. The names are {known}.")
        if name in names[: len(args)]:
            raise ArgumentError(f"{title}\n  got `{name}` twice, by position and by name.")
    rest = list(enumerate(names))[len(args) :]
    missing = [
        f"`{name}`" if name else f"parameter {i + 1}"
        for i, name in rest
        if name not in kwargs and signature[i].default is None
    ]
    if missing:
        raise ArgumentError(
            f"{title}\n  {count}; missing: {', '.join(missing)}.\n"
            "  Every parameter without a default needs a value. Pass jk.out(...) for an output."
        )
    return [*args, *(kwargs.get(name, DEFAULT) for _, name in rest)]


def as_fields(value: Any) -> Mapping[str, Any] | None:
    """The fields of a dict, a NamedTuple, a dataclass or a NumPy record, or else None."""
    if arrays.has_records(value) and value.size == 1:  # As in CuPy, an array of one is a value.
        record = value.reshape(())[()]
        return {name: record[name] for name in value.dtype.names}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def for_type(ctype: CType, value: Any) -> Any:
    """The value as `jax.numpy` takes it, unless it also has the fields of the type."""
    array = arrays.unwrapped(value)
    if array is not value and (given := as_fields(value)):
        lanes = "xyzw"[: ctype.count] if ctype.kind is Kind.VECTOR else ""
        if given.keys() <= {*lanes, *(field.name for field in ctype.fields)}:
            return value
    return array


def hint(value: Any, depth: int = 0) -> Hint:
    """What template deduction may know of an argument."""
    if (array := arrays.unwrapped(value)) is not value:
        found = hint(array, depth)
        if isinstance(found, ArrayHint):  # A dataclass may yet be meant for a struct.
            return dataclasses.replace(found, fields=_field_hints(value, depth))
        return found
    if isinstance(value, TensorMap):
        return None
    if isinstance(value, InOut | Const):
        if arrays.has_records(value.array):
            return None
        return _array_hint(value.array, marked=True, written=isinstance(value, InOut))
    if isinstance(value, Out):
        return None if value.dtype is None else _array_hint(value, marked=True, written=True)
    if arrays.has_records(value):
        return _field_hints(value, depth)
    if arrays.is_array(value):
        return _array_hint(value)
    if isinstance(value, np.generic):
        return ScalarHint(value.dtype.name, weak=False)
    if isinstance(value, int | float | complex):
        kind = next(kind for kind in (bool, int, float, complex) if isinstance(value, kind))
        return ScalarHint(arrays.dtype_name(jax.dtypes.canonicalize_dtype(kind)), weak=True)
    return _field_hints(value, depth)


def _field_hints(value: Any, depth: int) -> Mapping[str, Hint] | None:
    fields = as_fields(value)
    if fields is None or depth == MOST_NESTING:
        return None
    return {name: hint(item, depth + 1) for name, item in fields.items()}


def _array_hint(array: Any, marked: bool = False, written: bool = False) -> ArrayHint:
    spec = arrays.storage(array.shape, array.dtype)
    is_weak = getattr(array, "weak_type", False)
    return ArrayHint(arrays.dtype_name(spec.dtype), spec.shape, marked, is_weak, written)
