"""Takes apart the value for a struct, a vector or an array field."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxkern._arguments import accessors, scalars
from jaxkern._arguments.arrays import Mismatch, describe, is_array, is_key
from jaxkern._arguments.fields import as_fields
from jaxkern._types import CType, Field, Kind

Warn = Callable[[str], None]

_COMPLEX_LANES = {"real": "x", "re": "x", "imag": "y", "im": "y"}


def members(ctype: CType, value: Any, warn: Warn) -> list[tuple[Field, Any]]:
    """The fields that `value` gives, each with its value, in the order of their addresses."""
    given = as_fields(value)
    if given is None:
        raise Mismatch(
            f"is the struct {ctype.name}, but got {describe(value)}.\n"
            "Pass a dict, a NamedTuple or a dataclass of its fields."
        )
    _check_names(ctype, list(given), [field.name for field in ctype.fields])
    if accessors.is_accessor(ctype):
        given = accessors.completed(ctype, given, warn)
    fields = [field for field in ctype.fields if field.name in given]
    for field, following in itertools.pairwise(fields):
        if following.bits.start < field.bits.stop:
            raise Mismatch(
                f"got both `{field.name}` and `{following.name}`, which share memory.\n"
                "Give one member of a union."
            )
    return [(field, given[field.name]) for field in fields]


def omitted(ctype: CType, given: Sequence[tuple[Field, Any]]) -> list[str]:
    """The fields that have no value, and share no memory with one that has."""
    taken = {bit for field, _ in given for bit in field.bits}
    fields = (field for field in ctype.fields if field.name != "__vptr")  # the compiler's own
    return [f"`{field.name}`" for field in fields if taken.isdisjoint(field.bits)]


def elements(ctype: CType, value: Any, warn: Warn) -> Any:
    """The value of each element of a vector or an array field."""
    value = concrete(value, ctype)
    number = scalars.as_number(value)
    if isinstance(number, complex):
        value = (number.real, number.imag)
    elif ctype.kind is Kind.VECTOR and as_fields(value) is not None:
        value = _lanes(ctype, value, warn)
    is_sequence = isinstance(value, tuple | list) or (is_array(value) and value.ndim > 0)
    if not is_sequence or len(value) != ctype.count:
        got = f"{len(value)} values" if is_sequence else describe(value)
        raise Mismatch(f"is {ctype.name}, but got {got}.\nPass a tuple of {ctype.count}.")
    return value


def _lanes(ctype: CType, value: Any, warn: Warn) -> Sequence[Any]:
    """A vector by the names of its lanes. A named tuple with other names is a plain tuple."""
    lanes, given = list("xyzw"[: ctype.count]), as_fields(value) or {}
    names = list(given)
    if isinstance(value, tuple):
        names = [_COMPLEX_LANES.get(name.lower(), name.lower()) for name in names]
        if len(set(names).intersection(lanes)) < len(names):
            pairs = zip(names, lanes, strict=False)
            if any(name != lane and name in ("x", "y", "z") for name, lane in pairs):
                warn(
                    f"is {ctype.name}, whose lanes {', '.join(lanes)} will take "
                    f"{', '.join(given)} in that order.\nUse its names, or pass a plain tuple."
                )
            return value
    _check_names(ctype, names, lanes)
    named = dict(zip(names, given.values(), strict=True))
    default = 1 if ctype.name.removeprefix("const ") == "dim3" else 0  # as its constructor has it
    return [named.get(lane, default) for lane in lanes]


def _check_names(ctype: CType, given: Sequence[str], known: Sequence[str]) -> None:
    if unknown := set(given).difference(known):
        raise Mismatch(
            f"is {ctype.name}, which has no field `{min(unknown, key=given.index)}`.\n"
            f"Its fields are {', '.join(known) or 'none'}."
        )


def concrete(value: Any, ctype: CType) -> Any:
    """The value on the host. Only a scalar parameter of its own can be read on the device."""
    if not isinstance(value, jax.Array):
        return value
    if isinstance(value, jax.core.Tracer) or is_key(value.dtype):
        raise Mismatch(
            f"is {ctype.name}, but got the traced {describe(value)}.\n"
            "Fields and vectors take concrete numbers: pass a number or a tuple that is listed in "
            "static_argnames, or make it a pointer or a scalar parameter of its own."
        )
    return np.asarray(value)
