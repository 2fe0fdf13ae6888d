"""The sizes and strides that an array gives an accessor, a TensorInfo, a span or an mdspan."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import ArraySpec, Mismatch, describe, innermost
from jaxkern._types import ArrayView, CType, Field, Shape


class Viewed(NamedTuple):
    """The numbers for a view's members, and the order in which the array's axes must be stored."""

    members: list[tuple[Field, Any]]
    axes: tuple[int, ...] | None


def check_fillable(ctype: CType, view: ArrayView) -> None:
    if view.obstacle:
        raise Mismatch(
            f"is {ctype.name}, which an array cannot fill: {view.obstacle}.\n"
            "Take a pointer and sizes, and build it in the kernel."
        )


def numbers(ctype: CType, view: ArrayView, spec: ArraySpec) -> Viewed:
    """Raises `Mismatch` unless `view(i, j)` can mean `array[i, j]`."""
    got = f"is {ctype.name}, but got {describe(spec)}"
    shape = _in_elements(view, spec, got)
    if view.rank is not None:
        assert view.sizes is not None
        if len(shape) > (most := view.sizes.ctype.count):
            raise Mismatch(f"{got}, of more than {most} axes.\nReshape it.")
    elif len(shape) != len(view.extents):
        raise Mismatch(f"{got}.\nIt has rank {len(view.extents)}, so reshape the array to that.")
    elif any(fixed not in (None, size) for fixed, size in zip(view.extents, shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in view.extents)
        raise Mismatch(f"{got}.\nIts type fixes the sizes ({wanted}), but the array has {shape}.")
    is_held = [fixed is None for fixed in view.extents] or [True] * len(shape)
    sizes = [size for size, held in zip(shape, is_held, strict=True) if held]
    members: list[tuple[Field, Any]] = [(view.rank, len(shape))] if view.rank else []
    for field, values in (view.sizes, sizes), (view.strides, list(row_major(shape))):
        if field is not None:
            _check_index(innermost(field.ctype), shape, got)
            padded = values + [0] * (field.ctype.count - len(values))
            members.append((field, padded if field.ctype.element else values[0]))
    if not view.column_major or len(shape) < 2:
        return Viewed(members, None)
    if spec.shape[: len(shape)] != shape:
        raise Mismatch(f"{got}.\nIts layout is by columns, so give each element a last axis.")
    return Viewed(members, (*reversed(range(len(shape))), *range(len(shape), len(spec.shape))))


def _in_elements(view: ArrayView, spec: ArraySpec, got: str) -> Shape:
    """The shape, counted in the view's elements, of which a float4 takes four floats."""
    element, shape, itemsize = view.data.ctype.element, spec.shape, spec.dtype.itemsize
    assert element is not None
    size = element.size or itemsize  # of void
    if view.family == "span":
        count, rest = divmod(math.prod(shape) * itemsize, size)
        if rest:
            raise Mismatch(f"{got}, which does not fill whole elements of {size} bytes.")
        return (count,)
    if size == itemsize:
        return shape
    if not shape or shape[-1] * itemsize % size:
        raise Mismatch(f"{got}, whose last axis does not fill whole elements of {size} bytes.")
    last = shape[-1] * itemsize // size
    is_one_element = last == 1 and (view.rank is not None or len(shape) > len(view.extents))
    return shape[:-1] if is_one_element else (*shape[:-1], last)


def _check_index(index: CType, shape: Shape, got: str) -> None:
    """The kernel computes offsets in this type, so each size fitting is not enough."""
    most = np.iinfo(index.dtype or "int64").max
    if math.prod(filter(None, shape)) > most:
        raise Mismatch(
            f"{got}, and its indices of type {index.name} count only to {most}.\n"
            "Declare it with 64-bit indices, or launch it on less at a time."
        )


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def stored(array: Any, shape: Shape, axes: tuple[int, ...]) -> Any:
    """An operand with its elements in the order of those axes. Its buffer keeps the user's shape,
    from which an FFT takes its own."""
    if not array.ndim:
        return array
    module = np if isinstance(array, np.ndarray) else jnp
    return module.broadcast_to(array, shape).transpose(axes).reshape(shape)


def restored(result: Any, axes: tuple[int, ...]) -> Any:
    """The inverse of `stored`, since the axes are only ever reversed."""
    return result.reshape([result.shape[axis] for axis in axes]).transpose(axes)
