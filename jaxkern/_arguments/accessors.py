"""The sizes and strides of PyTorch's packed accessors, which its host code takes from a tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from jaxkern._arguments.arrays import Mismatch, is_array, storage
from jaxkern._arguments.markers import Const, InOut, Out
from jaxkern._types import CType, Kind, Shape

_FIELDS = {"data_": Kind.POINTER, "sizes_": Kind.ARRAY, "strides_": Kind.ARRAY}


def is_accessor(ctype: CType) -> bool:
    """Whether it has an accessor's fields, as a copy of PyTorch's class or a subclass does too."""
    return _FIELDS.items() <= {field.name: field.ctype.kind for field in ctype.fields}.items()


def completed(
    ctype: CType, given: Mapping[str, Any], warn: Callable[[str], None]
) -> Mapping[str, Any]:
    """The fields, with sizes and strides from the array where they are left out."""
    types = {field.name: field.ctype for field in ctype.fields}
    rank, shape = types["sizes_"].count, _shape(given.get("data_"), types["data_"])
    try:
        known = {
            k: tuple(map(operator.index, given[k])) for k in ("sizes_", "strides_") if k in given
        }
    except TypeError:
        return given  # Packing will say what is wrong, here and below.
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
    array = data.array if isinstance(data, Const | InOut) else data
    if not (is_array(array) or isinstance(array, Out)) or pointer.element is None:
        return None
    element = pointer.element
    if (dtype := element.dtype if array.dtype is None else array.dtype) is None:
        return None
    shape, dtype = storage(array.shape, dtype)
    lanes = element.size // dtype.itemsize
    if element.kind is Kind.SCALAR or lanes <= 1 or not shape:
        return shape
    if shape[-1] % lanes:
        return (math.prod(shape) // lanes,)
    return (*shape[:-1], shape[-1] // lanes)


def _strides(sizes: Shape, shape: Shape, got: str, warn: Callable[[str], None]) -> Shape:
    """Those of a corner of the array, or else of the array reshaped to `sizes`."""
    if len(sizes) == len(shape) and all(map(operator.le, sizes, shape)):
        return _row_major(shape)
    if math.prod(sizes) == math.prod(shape) and len(sizes) == len(shape):
        warn(
            f"{got}, but has the sizes {sizes}, so it will see the array reshaped and not "
            "transposed.\nGive `strides_` to say which is meant."
        )
    return _row_major(sizes)


def _row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
