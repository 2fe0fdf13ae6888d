"""The mathematics of a transform: its lengths, shapes, dtypes and scale."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._errors import ArgumentError
from jaxkern._types import Shape


class BadValue(ArgumentError, ValueError):
    """A length, an axis or a norm is wrong. `jax.numpy.fft` raises ValueError for these."""


@dataclass(frozen=True)
class Spec:
    """The transform `name` over the trailing axes of one example, of `shape` and `dtype`."""

    name: str
    shape: Shape
    dtype: np.dtype
    lengths: Shape
    norm: str

    @property
    def inverse(self) -> bool:
        return self.name.startswith("i")

    @property
    def from_real(self) -> bool:
        return self.name.startswith("r")

    @property
    def to_real(self) -> bool:
        return self.name.startswith("ir")

    @property
    def real_dtype(self) -> np.dtype:
        return np.finfo(self.dtype).dtype

    @property
    def input(self) -> jax.ShapeDtypeStruct:
        """What is transformed: the source after padding, truncation and promotion."""
        return self._side(is_real=self.from_real, is_half=self.to_real)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        return self._side(is_real=self.to_real, is_half=self.from_real)

    def _side(self, is_real: bool, is_half: bool) -> jax.ShapeDtypeStruct:
        *outer, last = self.lengths
        shape = (*self.shape[: -len(self.lengths)], *outer, last // 2 + 1 if is_half else last)
        dtype = self.real_dtype if is_real else np.promote_types(self.real_dtype, np.complex64)
        return jax.ShapeDtypeStruct(shape, dtype)

    @property
    def scale(self) -> float:
        """The factor on cuFFT's result, which is never normalised."""
        size = math.prod(self.lengths)
        if self.norm == "ortho":
            return size**-0.5
        return 1 / size if self.inverse == (self.norm == "backward") else 1.0

    def apply(self, x: jax.Array) -> jax.Array:
        """The transform in plain JAX. `x` may have more leading axes."""
        norm = None if self.norm == "backward" else self.norm
        if not self.to_real:
            function = jnp.fft.rfftn if self.from_real else jnp.fft.fftn
            return (jnp.fft.ifftn if self.inverse else function)(x, self.lengths, norm=norm)
        *outer, last = self.lengths
        if outer:
            x = jnp.fft.ifftn(x, outer, tuple(range(-len(self.lengths), -1)), norm)
        return jnp.fft.irfft(_hermitian(x.astype(self.input.dtype), last), last, norm=norm)

    def apply_transposably(self, x: jax.Array) -> jax.Array:
        """As `apply`. JAX transposes `rfft` into `irfft`, whose input needs the same care."""
        y = self.apply(x)
        return _hermitian(y, self.lengths[0]) if self.from_real and len(self.lengths) == 1 else y


def _hermitian(x: jax.Array, length: int) -> jax.Array:
    """Drops the imaginary parts that the spectrum of a real signal cannot have.

    NumPy ignores them, but on a GPU they leak into the result of `jnp.fft.irfft`.
    """
    k = jax.lax.broadcasted_iota(np.int32, (1,) * (x.ndim - 1) + x.shape[-1:], x.ndim - 1)
    is_real = (k == 0) | (k == (0 if length % 2 else length // 2))
    return jnp.where(is_real, x.real.astype(x.dtype), x)


def checked_norm(name: str, norm: Any) -> str:
    if norm is None or (isinstance(norm, str) and norm in ("backward", "ortho", "forward")):
        return norm or "backward"
    raise BadValue(f'jk.fft.{name}: norm must be "backward", "ortho" or "forward", got {norm!r}.')


def integers(name: str, what: str, values: Any) -> Shape:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentError(
            f"jk.fft.{name}: {what} must be ints that are known when tracing, got {values!r}."
        ) from None


def axes_and_lengths(name: str, shape: Shape, s: Any, axes: Any) -> tuple[Shape, Shape]:
    """The axes to transform, counted from the first, and the length of the signal along each."""
    s = None if s is None else integers(name, "the lengths", s)
    if axes is None:
        axes = range(-len(shape if s is None else s), 0)
    given = integers(name, "the axes", axes)
    if any(not -len(shape) <= axis < len(shape) for axis in given):
        raise BadValue(f"jk.fft.{name}: an input of shape {shape} has no axes {given}.")
    axes = tuple(axis % len(shape) for axis in given)
    if len(set(axes)) != len(axes):
        raise BadValue(f"jk.fft.{name}: the axes {given} repeat. Name each once.")
    if s is None:
        s = tuple(shape[axis] for axis in axes)
        if name.startswith("ir") and s:
            s = (*s[:-1], 2 * (s[-1] - 1))
    if len(s) != len(axes):
        raise BadValue(f"jk.fft.{name}: got the lengths {s} for the axes {given}. Give one each.")
    if any(isinstance(length, int) and length < 1 for length in s):
        raise BadValue(
            f"jk.fft.{name}: lengths must be positive, but are {s} for an input of shape {shape}."
        )
    sizes = [*(size for axis, size in enumerate(shape) if axis not in axes), *s]
    if math.prod(size for size in sizes if isinstance(size, int) and size) * 16 >= 2**63:
        raise BadValue(
            f"jk.fft.{name}: the lengths {s} over an input of shape {shape} make 2**59 elements or "
            "more, which no array can hold. Check both."
        )
    return axes, s


def working_dtype(name: str, dtype: Any) -> np.dtype:
    """What values of `dtype` are promoted to: a float or a complex type of 32 or 64 bits."""
    dtype = jnp.dtype(dtype)
    if dtype.kind == "c" and name.startswith("r"):
        raise BadValue(
            f"jk.fft.{name} takes real input, but got {dtype}.\n"
            f"  Use jk.fft.{name[1:]}, or pass the real part."
        )
    if dtype.kind in "iu" and dtype.itemsize == 8:
        return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))
    return dtype if dtype.kind == "c" or dtype == np.float64 else np.dtype(np.float32)
