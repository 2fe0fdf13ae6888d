"""Takes apart the value for a struct, a vector or an array field."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxkern._arguments import records, scalars
from jaxkern._arguments.arrays import (
    Mismatch,
    describe,
    has_records,
    is_array,
    is_key,
    storage,
    unwrapped,
)
from jaxkern._arguments.fields import as_fields
from jaxkern._arguments.markers import Const, InOut, Out
from jaxkern._arguments.views import row_major
from jaxkern._types import ArrayView, CType, Field, Kind, Shape

Warn = Callable[[str], None]

_COMPLEX_LANES = {"real": "x", "re": "x", "imag": "y", "im": "y"}

_ACCESSOR_FIELDS = {"data_": Kind.POINTER, "sizes_": Kind.ARRAY, "strides_": Kind.ARRAY}


def members(ctype: CType, value: Any, warn: Warn) -> list[tuple[Field, Any]]:
    """The fields that `value` gives, each with its value, in the order of their addresses."""
    given = _fields(ctype, value)
    if given is None:
        fix = "Pass a NumPy record, a dict, a NamedTuple or a dataclass of its fields."
        if ctype.view:
            fix = "Pass an array, jk.out(...) for an output, or None for an empty one."
        elif ctype.fields:
            fix += f" They are {', '.join(field.name for field in ctype.fields)}."
        raise Mismatch(f"is the struct {ctype.name}, but got {describe(value)}.\n{fix}")
    _check_names(ctype, list(given), [field.name for field in ctype.fields])
    if _is_accessor(ctype):
        given = _with_sizes(ctype, given, warn)
    fields = [field for field in ctype.fields if field.name in given]
    for field, following in itertools.pairwise(fields):
        if following.bits.start < field.bits.stop:
            raise Mismatch(
                f"got both `{field.name}` and `{following.name}`, which share memory.\n"
                "Give one member of a union."
            )
    return [(field, given[field.name]) for field in fields]


def _fields(ctype: CType, value: Any) -> Mapping[str, Any] | None:
    given = as_fields(value)
    if given is None or not has_records(value):
        return given
    return dict(zip(records.field_names(ctype, value.dtype), given.values(), strict=True))


def lone_array(view: ArrayView, given: Sequence[tuple[Field, Any]]) -> Any:
    """The array or marker for a view's pointer, if its sizes are not given; or else None."""
    lacks_sizes = view.sizes is not None and [field for field, _ in given] == [view.data]
    array = unwrapped(given[0][1]) if lacks_sizes else None
    return array if is_array(array) or isinstance(array, Out | InOut | Const) else None


def omitted(ctype: CType, given: Sequence[tuple[Field, Any]]) -> list[str]:
    """The fields that have no value, and share no memory with one that has."""
    taken = {bit for field, _ in given for bit in field.bits}
    fields = (field for field in ctype.fields if field.name != "__vptr")  # the compiler's own
    return [f"`{field.name}`" for field in fields if taken.isdisjoint(field.bits)]


def elements(ctype: CType, value: Any, warn: Warn) -> Any:
    """The value of each element of a vector or an array field."""
    is_traced = isinstance(value, jax.core.Tracer) and not is_key(value.dtype)
    value = value if is_traced else scalars.concrete(value, ctype)
    number = scalars.as_number(value)
    if isinstance(number, complex):
        value = (number.real, number.imag)
    elif is_traced and value.ndim == 0 and value.dtype.kind == "c":
        value = (value.real, value.imag)
    elif ctype.kind is Kind.VECTOR and as_fields(value) is not None:
        value = _lanes(ctype, value, warn)
    is_sequence = isinstance(value, tuple | list) or (is_array(value) and value.ndim > 0)
    if not is_sequence or len(value) != ctype.count:
        got = f"{len(value)} values" if is_sequence else describe(value)
        raise Mismatch(f"is {ctype.name}, but got {got}.\nPass a tuple of {ctype.count}.")
    return value


def _lanes(ctype: CType, value: Any, warn: Warn) -> Sequence[Any]:
    """A vector by the names of its lanes. A named tuple with other names is a plain tuple."""
    lanes, given = list("xyzw"[: ctype.count]), _fields(ctype, value) or {}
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


def _is_accessor(ctype: CType) -> bool:
    """Whether it has the fields of PyTorch's packed accessor, as a copy or a subclass does too."""
    kinds = {field.name: field.ctype.kind for field in ctype.fields}
    return _ACCESSOR_FIELDS.items() <= kinds.items()


def _with_sizes(ctype: CType, given: Mapping[str, Any], warn: Warn) -> Mapping[str, Any]:
    """An accessor's fields. Sizes and strides that are left out come from the array."""
    types = {field.name: field.ctype for field in ctype.fields}
    rank, shape = types["sizes_"].count, _shape(given.get("data_"), types["data_"])
    try:
        known = {
            k: tuple(map(operator.index, given[k])) for k in ("sizes_", "strides_") if k in given
        }
    except TypeError:  # They are traced, or packing will say what is wrong, here and below.
        if shape is not None and len(shape) == rank:
            return {"sizes_": shape, "strides_": row_major(shape), **given}
        if shape is not None and not given.keys() >= {"sizes_", "strides_"}:
            raise Mismatch(
                f"is an accessor of rank {rank} over an array of shape {shape}.\n"
                "Give both `sizes_` and `strides_`, or reshape the array."
            ) from None
        return given
    if shape is None or any(len(values) != rank for values in known.values()):
        return given
    if len(shape) != rank and rank == 1:
        shape = (math.prod(shape),)
    elif len(shape) == rank + 1 and shape[-1] == 1:
        shape = shape[:-1]
    got = f"is an accessor of rank {rank} over an array of shape {shape}"
    if "sizes_" not in known and len(shape) != rank:
        problem = f"{got}, and has no `sizes_`.\nGive them, or reshape the array."
        if not known:
            raise Mismatch(problem)
        warn(problem)
        return given
    sizes = known.get("sizes_", shape)
    strides = known.get("strides_") or _strides(sizes, shape, got, warn)
    steps = [(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]
    if "sizes_" in known and all(sizes) and (min(steps) < 0 or sum(steps) >= math.prod(shape)):
        warn(
            f"{got}, but its sizes {sizes} and strides {strides} reach outside that.\n"
            "Leave both out, to have the array's own."
        )
    return {**given, "sizes_": sizes, "strides_": strides}


def _shape(data: Any, pointer: CType) -> Shape | None:
    """That of the array, counted in what the pointer points to, such as whole float4s."""
    array = data.array if isinstance(data, Const | InOut) else unwrapped(data)
    if not (is_array(array) or isinstance(array, Out)) or pointer.element is None:
        return None
    element = pointer.element
    if (
        dtype := (element.uniform or element).dtype if array.dtype is None else array.dtype
    ) is None:
        return None
    shape, dtype = storage(array.shape, dtype)
    lanes = element.size // dtype.itemsize
    if element.kind is Kind.SCALAR or lanes <= 1 or not shape:
        return shape
    if shape[-1] % lanes:
        return (math.prod(shape) // lanes,)
    return (*shape[:-1], shape[-1] // lanes)


def _strides(sizes: Shape, shape: Shape, got: str, warn: Warn) -> Shape:
    """Those of a corner of the array, or else of the array reshaped to `sizes`."""
    if len(sizes) == len(shape) and all(map(operator.le, sizes, shape)):
        return row_major(shape)
    if math.prod(sizes) == math.prod(shape) and len(sizes) == len(shape):
        warn(
            f"{got}, but has the sizes {sizes}, so it will see the array reshaped and not "
            "transposed.\nGive `strides_` to say which is meant."
        )
    return row_major(sizes)
