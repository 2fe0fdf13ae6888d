"""Which numbers a scalar parameter or an output's fill takes, and their bytes."""

from __future__ import annotations

import cmath
import contextlib
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import Mismatch, describe, is_array, is_key, needs_x64
from jaxkern._arguments.binding import Buffer
from jaxkern._types import CType

NAN, HIGH, LOW = 1, 2, 3
"""The kinds of poison. What differs between them was not written: NaN alone may be a right answer,
and vanishes in a maximum."""

poisoning = jax.make_user_context(default_value=0)
"""A context that holds the kind, or 0, and is read while tracing. It fills the outputs that have no
fill, so that what a kernel misses shows."""


def as_number(value: Any) -> bool | int | float | complex | None:
    """The Python number that a value on the host holds, or None if it is no number."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = None if value.dtype.kind in "mM" else value.item()
    if isinstance(value, np.longdouble):  # Its `item` is itself.
        value = float(value)
    return value if isinstance(value, int | float | complex) else None


def concrete(value: Any, ctype: CType) -> Any:
    """The value on the host. It is for a place that the device cannot fill."""
    if not isinstance(value, jax.Array):
        return value
    if isinstance(value, jax.core.Tracer) or is_key(value.dtype):
        raise Mismatch(
            f"is {ctype.name}, but got the traced {describe(value)}.\n"
            "This takes a concrete number: pass a number or a tuple that is listed in "
            "static_argnames, or make it a pointer or a scalar parameter of its own."
        )
    return np.asarray(value)


def convert(value: Any, dtype: Any, what: str, width: int = 0) -> np.ndarray:
    """A number as a 0-d array of `dtype`, which fits a bit-field if that has a `width`.

    `what` says what wants it, as in "is int".
    """
    dtype, number = jnp.dtype(dtype), as_number(value)
    if isinstance(number, int) and dtype.kind in "biu":
        low, high = _range(dtype, width)
        if low <= number <= high:
            return np.array(number, dtype)
    got = f"{what}, but got {describe(value)}"
    if jax.export.is_symbolic_dim(value):
        raise Mismatch(f"{what}, but got the symbolic size {value}.\nExport once for each shape.")
    if number is None:
        raise Mismatch(f"{got}.\nPass one number.")
    if isinstance(number, complex) and dtype.kind != "c":
        raise Mismatch(f"{got}.\nPass its real part, or declare a complex type.")
    if dtype.kind not in "biu":
        return _to_inexact(number, dtype, got)
    if not isinstance(number, int):
        raise Mismatch(f"{got}.\nPass an integer: convert it with int(), or divide with //.")
    fix = "Pass a number in that range, or declare a type that holds this one."
    raise Mismatch(f"{got}, which does not fit in {low} to {high}.\n{fix}")


@functools.cache
def _range(dtype: np.dtype, width: int) -> tuple[int, int]:
    bits = 1 if dtype == np.bool_ else min(width or 64, 8 * dtype.itemsize)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype.kind == "i" else (0, 2**bits - 1)


def _to_inexact(number: complex, dtype: np.dtype, got: str) -> np.ndarray:
    try:
        wide = complex(number)
    except OverflowError:
        raise Mismatch(f"{got}, which does not fit in any float.") from None
    exact = isinstance(number, int) and abs(number) < 2**63 and dtype.kind == "f"
    source = np.array(wide if dtype.kind == "c" else number if exact else wide.real)
    with np.errstate(all="ignore"):
        narrow = source.astype(dtype)
        result = complex(narrow.astype(np.complex128 if dtype.kind == "c" else np.float64))
    overflows = cmath.isfinite(wide) != cmath.isfinite(result)
    if overflows or cmath.isnan(wide) != cmath.isnan(result) or (wide != 0 and result == 0):
        raise Mismatch(
            f"{got}, which does not fit: it would become {narrow}.\nDeclare a wider type."
        )
    return narrow


def native_bytes(scalar: Any) -> bytes:
    """The bytes of a NumPy scalar or 0-d array, as a kernel reads them."""
    return scalar.astype(scalar.dtype.newbyteorder("=")).tobytes()


def foreign(value: Any, ctype: CType) -> bytes:
    """The bytes for a type that has no dtype, such as a function pointer or `__int128`."""
    got, number = f"is {ctype.name}, but got {describe(value)}", as_number(value)
    if "__int128" in ctype.name and "(" not in ctype.name:
        if isinstance(number, int):
            with contextlib.suppress(OverflowError):
                return number.to_bytes(16, "little", signed="unsigned" not in ctype.name)
        fix = "Pass a Python int that fits it."
    elif value is None and "::*" not in ctype.name:  # A null pointer to a member is not zero.
        return bytes(ctype.size)
    elif "(" in ctype.name:
        fix = (
            "A function has no address until its kernel is loaded. Call it by name in the kernel, "
            "or make it a template argument. None is a null pointer."
        )
    else:
        fix = "No Python value stands for that type: declare a number, a struct or a pointer."
    if isinstance(value, np.generic) and value.itemsize == ctype.size:  # the bits themselves
        return native_bytes(value)
    raise Mismatch(f"{got}.\n{fix}")


def check_traced(value: jax.Array, dtype: Any, what: str) -> None:
    """Raises `Mismatch` unless the device can convert the array's elements to `dtype`."""
    dtype, source = jnp.dtype(dtype), value.dtype
    got = f"{what}, but got {describe(value)}"
    if is_key(source) or source == jax.dtypes.float0:
        raise Mismatch(f"{got}.\nPass one number.")
    if source.kind == "c" and dtype.kind != "c":
        raise Mismatch(f"{got}.\nPass its real part, or declare a complex type.")
    if not jnp.issubdtype(source, jnp.inexact):
        return
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise Mismatch(
            f"{got}.\nPass an integer: cast it with .astype(jnp.int32), or list it in "
            "static_argnames and convert it with int()."
        )
    if jax.typeof(value).weak_type and jnp.finfo(source).bits < jnp.finfo(dtype).bits == 64:
        raise Mismatch(
            f"{what}, but got a Python float that JAX has already rounded to {source}.\n"
            "List it in static_argnames, or set jax_enable_x64."
        )


def fill(value: Any, buffer: Buffer) -> Any:
    """A number or an array as the buffer's dtype, not yet broadcast to its shape."""
    what = f"holds {buffer.dtype} and needs a fill of that type"
    number = as_number(value)
    if not is_array(value) or number is not None:
        is_integer = not jnp.issubdtype(buffer.dtype, jnp.inexact)
        if is_integer and isinstance(number, float) and number.is_integer():
            value = int(number)
        return convert(value, buffer.dtype, what)
    sizes = zip(value.shape[::-1], buffer.shape[::-1], strict=False)
    if value.ndim > len(buffer.shape) or any(size not in (1, full) for size, full in sizes):
        raise Mismatch(
            f"has the shape {buffer.shape}, to which its fill {describe(value)} does not broadcast."
        )
    if isinstance(value, jax.Array):
        check_traced(value, buffer.dtype, what)
        if needs_x64(buffer.dtype):
            return value  # It is for scratch, and `as_words` widens it.
    elif not np.can_cast(value.dtype, buffer.dtype, "same_kind"):
        raise Mismatch(f"{what}, but got {describe(value)}.\nCast it with .astype().")
    elif value.size and value.dtype != buffer.dtype:
        for extreme in _extremes(value, buffer.dtype):
            convert(extreme, buffer.dtype, what)
    return value.astype(buffer.dtype)


def _extremes(array: np.ndarray, dtype: np.dtype) -> list[Any]:
    """The numbers of an array that would be the first to overflow `dtype`."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return [array.min(), array.max()]
    parts = np.abs(np.concatenate([array.real, array.imag], axis=None).astype(np.float64))
    return [parts.max(initial=1, where=np.isfinite(parts))]


def as_words(fill: Any, dtype: np.dtype) -> Any:
    """The fill of a 64-bit scratch array as 32-bit words, along a new last axis."""
    if isinstance(fill, np.ndarray):
        return np.array(fill, dtype, order="C")[..., None].view(np.uint32)
    if jnp.issubdtype(dtype, jnp.inexact):
        raise Mismatch(
            f"holds {dtype}, to which JAX can widen the fill {describe(fill)} only with "
            "jax_enable_x64.\nSet that, or fill it with a number or a NumPy array."
        )
    is_signed = jnp.issubdtype(fill.dtype, jnp.signedinteger)
    low = fill.astype(jnp.int32 if is_signed else jnp.uint32)
    return jnp.stack([low, low >> 31 if is_signed else jnp.zeros_like(low)], -1).view(jnp.uint32)


def poison_value(dtype: np.dtype) -> np.ndarray:
    """NaN, or an unlikely number where the dtype has none; or else a high or a low number."""
    kind = poisoning.value
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.array(kind != HIGH)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        choices = {NAN: limits.max // 11 * 7 + 1, HIGH: limits.max - 1, LOW: limits.min + 1}
        return np.array(choices[kind], dtype)
    largest = min(float(jnp.finfo(dtype).max), 1e30)
    return np.array({NAN: np.nan, HIGH: largest, LOW: -largest}[kind]).astype(dtype)
