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
    """An output, for a pointer that the kernel writes. The launch returns it.

    Args:
        like: An array, a `ShapeDtypeStruct` or a shape.
        dtype: By default that of `like`, or else the type that the parameter points to.
        fill: A number, or an array that broadcasts, for the output to start as. Without it,
            elements that the kernel does not write hold anything.

    Raises:
        ArgumentError: If the shape is negative or not known when tracing, or `dtype` is no dtype.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> print(cu.twice(1, 1)(jnp.ones(1), jk.out(3, fill=-1)))
        [ 2. -1. -1.]
    """
    if type(like) in _concrete and dtype is None and fill is None:
        aval = like.aval
        return Out(aval.shape, aval.dtype, None, True)
    _note(like)
    return Out(*_shape_and_dtype("jk.out", like, dtype), unwrapped(fill), returned=True)


def scratch(like: Any, dtype: Any = None, *, fill: Any = None) -> Out:
    """Memory for the kernel to work in. It is as `jk.out`, but the launch does not return it.

    Args:
        like: An array, a `ShapeDtypeStruct` or a shape.
        dtype: By default that of `like`, or else the type that the parameter points to.
        fill: A number, or an array that broadcasts, for it to start as. Without it, it holds
            anything. Nothing is kept from one launch to the next.

    Raises:
        ArgumentError: If the shape is negative or not known when tracing, or `dtype` is no dtype.

    Example:
        >>> cu = jk.Module("__global__ void add(float* x, float* y) { *y += *x; }")
        >>> print(cu.add(1, 1)(jk.scratch(1, fill=5), jk.out(1, fill=1)))
        [6.]
    """
    return Out(*_shape_and_dtype("jk.scratch", like, dtype), unwrapped(fill), returned=False)


def inout(x: Any) -> InOut:
    """An output that starts as `x`, for a kernel that works in place. The launch returns it.

    Args:
        x: A JAX or NumPy array. It keeps its value, and is not copied if it is dead or donated.

    Raises:
        ArgumentError: If `x` is no array. For a `jax.Ref`, pass `ref[...]`.

    Example:
        >>> cu = jk.Module("__global__ void add(float* x, float* y) { *y += *x; }")
        >>> x = jnp.ones(1)
        >>> print(cu.add(1, 1)(jk.const(x), jk.inout(x)), x)
        [2.] [1.]
    """
    return InOut(_array("jk.inout", x))


def const(x: Any) -> Const:
    """An input for a pointer that lacks `const`: a promise that the kernel only reads it.

    Args:
        x: A JAX or NumPy array. On a GPU, a kernel that breaks the promise changes it.

    Raises:
        ArgumentError: If `x` is no array.

    Example:
        >>> cu = jk.Module("__global__ void add(float* x, float* y) { *y += *x; }")
        >>> print(cu.add(1, 1)(jk.const(jnp.ones(1)), jk.out(1, fill=2)))
        [3.]
    """
    return Const(_array("jk.const", x))


def tensor_map(buffer: Any, box: int | Sequence[int], *, swizzle: int | None = None) -> TensorMap:
    """A TMA descriptor, for a `CUtensorMap` parameter. It runs on a GPU of sm_90 or later.

    Args:
        buffer: An input array, or an `out`, `inout` or `scratch`, of one to five axes.
        box: The shape of one copy, in the array's axis order. Each size is at most 256. Its last
            axis and the array's are multiples of 16 bytes.
        swizzle: 32, 64 or 128 bytes, or None.

    Raises:
        ArgumentError: If the buffer, the box or the swizzle is none of these. The launch raises
            it where the box does not suit the array.

    Example:
        >>> cu = jk.Module('''#include <cuda.h>
        ... __global__ void draw(const __grid_constant__ CUtensorMap y) { /* TMA stores */ }''')
        >>> y = jk.tensor_map(jk.out((24, 32), jnp.float32), box=(8, 16))
        >>> with jk.options(arch="sm_90a"):
        ...     jax.eval_shape(lambda: cu.draw((2, 3), 128)(y)).shape
        (24, 32)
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
