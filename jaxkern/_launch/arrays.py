"""Which arrays a pointer takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._errors import ArgumentError
from jaxkern._types import CType, Kind


class Mismatch(Exception):
    """A value does not fit its type. The text continues a sentence that names the parameter."""


class Spec(NamedTuple):
    """The shape and dtype that a kernel sees."""

    shape: tuple[int, ...]
    dtype: np.dtype


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy works out slowly on every call."""
    return dtype.name


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def is_key(dtype: Any) -> bool:
    return not isinstance(dtype, np.dtype) and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def describe(value: Any) -> str:
    """A short text for any value, such as `float32[3,4]`."""
    if isinstance(value, np.generic):
        return f"the {value.dtype} {value}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        text = f"{value.dtype}[{','.join(map(str, value.shape))}]"
        foreign = not is_array(value) and not isinstance(value, jax.ShapeDtypeStruct | Spec)
        return f"a {type(value).__module__}.{type(value).__name__} of {text}" if foreign else text
    if value is None:
        return "None"
    if isinstance(value, int | float | complex | str):
        return f"the {type(value).__name__} {value!r:.60}"
    return f"a {type(value).__name__}"


def static_shape(shape: Sequence[Any]) -> tuple[Any, ...]:
    """The shape as a tuple. Raises if it has a symbolic dimension."""
    if any(type(size) is not int and jax.export.is_symbolic_dim(size) for size in shape):
        raise ArgumentError(
            f"A launch needs concrete sizes, but got the symbolic shape {tuple(shape)}.\n"
            "  Its grid and arguments are fixed when tracing: export once for each shape."
        )
    return tuple(shape)


def storage(shape: Sequence[int], dtype: Any) -> Spec:
    """The shape and dtype given, or those of a PRNG key's words."""
    if not is_key(dtype):
        return Spec(static_shape(shape), np.dtype(dtype))
    words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(static_shape(shape), dtype))
    return Spec(words.shape, words.dtype)


def innermost(ctype: CType) -> CType:
    """The type of the elements of a vector or an array, or the type itself."""
    while ctype.kind in (Kind.VECTOR, Kind.ARRAY) and ctype.element is not None:
        ctype = ctype.element
    return ctype


def check_elements(name: str, pointee: CType, spec: Spec, verb: str = "points to") -> None:
    """Raises `Mismatch` unless an array of `spec` can be read as `pointee`s."""

    def got() -> str:
        return f"{verb} {pointee.name.removeprefix('const ')}, but got {describe(spec)}"

    element, dtype = innermost(pointee), spec.dtype
    if element.kind is Kind.POINTER:
        raise Mismatch(f"{got()}.\nA JAX array cannot hold addresses: pass offsets into one array.")
    if element.kind is Kind.TENSOR_MAP:
        raise Mismatch(f"{got()}.\nTake the CUtensorMap by value, as a const __grid_constant__.")
    if element.dtype is not None and not _matches(pointee, element, dtype):
        fix = f"Cast it with {name}.astype(jnp.{element.dtype}), or make the kernel a template."
        if _needs_x64(jnp.dtype(element.dtype)):
            fix += f" {element.dtype} needs jax_enable_x64."
        raise Mismatch(f"{got()}.\n{fix}")
    if not _is_storable(dtype):
        raise Mismatch(
            f"{got()}.\nIts elements must be whole bytes, native-endian, of a JAX dtype."
        )
    if _needs_x64(dtype):
        raise Mismatch(
            f"got {describe(spec)}, and 64-bit arrays need jax_enable_x64.\n"
            'Call jax.config.update("jax_enable_x64", True), or use a 32-bit type.'
        )
    if element.dtype is not None and math.prod(spec.shape) * dtype.itemsize % pointee.size:
        raise Mismatch(
            f"{got()}, which does not fill whole vectors of {pointee.size} bytes.\n"
            f"Pad it to a multiple of {pointee.size // dtype.itemsize} elements."
        )


def _matches(pointee: CType, element: CType, dtype: np.dtype) -> bool:
    if dtype == jnp.dtype(element.dtype):
        return True
    if element.kind in (Kind.CHAR, Kind.ENUM):
        return dtype.kind in "iu" and dtype.itemsize == element.size
    pairs = element is not pointee and pointee.size % dtype.itemsize == 0
    return pairs and dtype.kind == "c" and np.finfo(dtype).dtype == jnp.dtype(element.dtype)


@functools.cache
def _is_storable(dtype: np.dtype) -> bool:
    if not dtype.isnative or dtype.name in ("float128", "complex256") or dtype.kind in "mM":
        return False
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).bits >= 8
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.finfo(dtype).bits >= 8
    return dtype == np.bool_


def _needs_x64(dtype: np.dtype) -> bool:
    return jax.dtypes.canonicalize_dtype(dtype) != dtype
