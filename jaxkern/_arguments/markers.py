"""The markers that say what a pointer argument is for: `out`, `inout`, `scratch` and `const`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxkern._arguments.arrays import describe, is_array, static_shape, unwrapped
from jaxkern._errors import ArgumentError

# Every eager launch makes its markers anew. So they are not frozen, which takes thrice the time,
# and `out` knows JAX's concrete arrays by their types.
_concrete: set[type] = set()


@dataclass(eq=False, slots=True)
class Out:
    """An array that the kernel writes. A `dtype` of None stands for the pointer's."""

    shape: tuple[int, ...]
    dtype: Any
    fill: Any
    returned: bool


@dataclass(eq=False, slots=True)
class InOut:
    """An output that starts as `array`."""

    array: Any


@dataclass(eq=False, slots=True)
class Const:
    """An input that the kernel promises not to write."""

    array: Any


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A TMA descriptor over an input or an output."""

    buffer: Any
    box: tuple[int, ...]
    swizzle: int | None


def out(like: Any, dtype: Any = None, *, fill: Any = None) -> Out:
    """An output shaped as `like`: an array, a `ShapeDtypeStruct` or a shape.

    The dtype is `dtype`, else that of `like`, else the type that the parameter points to.
    The output is uninitialised unless `fill` is given.
    """
    if type(like) in _concrete and dtype is None and fill is None:
        aval = like.aval
        return Out(aval.shape, aval.dtype, None, True)
    _note(like)
    return Out(*_shape_and_dtype("jk.out", like, dtype), unwrapped(fill), returned=True)


def scratch(like: Any, dtype: Any = None, *, fill: Any = None) -> Out:
    """As `out`, but the array is not returned."""
    return Out(*_shape_and_dtype("jk.scratch", like, dtype), unwrapped(fill), returned=False)


def inout(x: Any) -> InOut:
    """An output that starts as `x`. `x` keeps its value, and is not copied if dead or donated."""
    return InOut(_array("jk.inout", x))


def const(x: Any) -> Const:
    """An input for a pointer that lacks `const`: a promise that the kernel only reads it."""
    return Const(_array("jk.const", x))


def tensor_map(buffer: Any, box: int | Sequence[int], *, swizzle: int | None = None) -> TensorMap:
    """A `CUtensorMap` over an input array, or over an `out`, `inout` or `scratch`.

    `box` is the shape of one copy, in the array's axis order. `swizzle` is 32, 64 or 128 bytes.
    """
    if not isinstance(buffer, Out | InOut | Const):
        buffer = _array("jk.tensor_map", buffer)
    if swizzle not in (None, 32, 64, 128):
        raise ArgumentError(f"swizzle must be None, 32, 64 or 128 (bytes), got {swizzle!r}.")
    return TensorMap(buffer, sizes("The box of jk.tensor_map", box), swizzle)


def _array(caller: str, x: Any) -> Any:
    if type(x) in _concrete:
        return x
    x = unwrapped(x)
    if isinstance(x, jax.Ref):
        raise ArgumentError(
            f"{caller} cannot take a jax.Ref itself.\n"
            "  Pass ref[...]. To update it in place, write "
            "ref[...] = kernel(...)(jk.inout(ref[...]))."
        )
    if isinstance(x, np.generic):  # With a marker it is no number by value, and it has a dtype.
        x = np.asarray(x)
    if not is_array(x):
        raise ArgumentError(f"{caller} takes a JAX or NumPy array, but got {describe(x)}.")
    _note(x)
    return x


def _note(x: Any) -> None:
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        _concrete.add(type(x))


def _shape_and_dtype(caller: str, like: Any, dtype: Any) -> tuple[tuple[int, ...], Any]:
    like = unwrapped(like)
    if hasattr(like, "shape") and hasattr(like, "dtype") and not isinstance(like, np.integer):
        shape, default = static_shape(like.shape), like.dtype
    else:
        shape, default = sizes(f"The shape of {caller}", like), None
    if dtype is None:
        return shape, default
    if dtype in (bool, int, float, complex):
        return shape, jax.dtypes.canonicalize_dtype(dtype)
    try:
        is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
        return shape, dtype if is_key else np.dtype(dtype)
    except TypeError:
        raise ArgumentError(
            f"The second argument of {caller} is a dtype, but got {describe(dtype)}.\n"
            f"  A shape is one tuple, and a fill is a keyword: {caller}((m, n), fill=0)."
        ) from None


def sizes(what: str, value: Any) -> tuple[int, ...]:
    """An int or several as a shape. `what` names it in errors."""
    items = static_shape(value if isinstance(value, tuple | list) else (value,))
    try:
        shape = tuple(map(operator.index, items))
    except TypeError:
        raise ArgumentError(
            f"{what} must be ints that are known when tracing, but got {value!r}."
        ) from None
    if any(size < 0 for size in shape):
        raise ArgumentError(f"{what} cannot be negative, but got {value!r}.")
    return shape
