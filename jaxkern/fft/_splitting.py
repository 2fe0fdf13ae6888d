"""Transforms whose batch axes XLA splits over an automatic mesh, also where its own FFT's are not.

Older versions gather the input of `jax.numpy.fft` on every device. There a GPU uses our own call
of cuFFT, and what remains is written with products, which XLA does split.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern.fft._spec import Spec

XLA_GATHERS = jax.__version_info__ < (0, 12, 2)

_RADIX = 16
_LARGEST_MATRIX = 128


def through_complex(
    spec: Spec, transform: Callable[[jax.Array], jax.Array], x: jax.Array
) -> jax.Array:
    """`spec.apply(x)`, from the unscaled complex `transform` over the same axes and lengths."""
    count, last = len(spec.lengths), spec.lengths[-1]
    x = _resized(x, spec.input.shape[-count:]).astype(np.promote_types(spec.dtype, np.complex64))
    if spec.to_real:  # A term stands for its mirror image too, unless it is its own.
        weights = np.where(2 * np.arange(x.shape[-1]) % last, 2, 1)
        x = _resized(_times(x, weights), spec.lengths)
    y = _times(transform(x), np.array(spec.scale))
    return y.real if spec.to_real else _resized(y, spec.output.shape[-count:])


def with_products(spec: Spec, x: jax.Array) -> jax.Array:
    """`spec.apply(x)` without XLA's FFT."""

    def transform(x: jax.Array) -> jax.Array:
        for axis in range(-len(spec.lengths), 0):
            x = _along_last(x.swapaxes(axis, -1), 1 if spec.inverse else -1).swapaxes(axis, -1)
        return x

    return through_complex(spec, transform, x)


def _resized(x: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """Pads or truncates the last axes."""
    wanted = (*x.shape[: -len(sizes)], *sizes)
    edges = [(0, new - old, 0) for old, new in zip(x.shape, wanted, strict=True)]
    return x if wanted == x.shape else jax.lax.pad(x, np.zeros((), x.dtype), edges)


def _times(x: jax.Array, constant: np.ndarray) -> jax.Array:
    return x * np.expand_dims(constant, tuple(range(x.ndim - constant.ndim))).astype(x.dtype)


def _roots(rows: int, columns: int, order: int, sign: int) -> np.ndarray:
    return np.exp(sign * 2j * np.pi / order * np.outer(np.arange(rows), np.arange(columns)))


def _along_last(x: jax.Array, sign: int) -> jax.Array:
    """Cooley and Tukey's algorithm, which takes one factor of the length at a time."""
    *batch, length = x.shape
    if length == 1:
        return x
    sizes = [*range(_RADIX, 1, -1), *range(_RADIX + 1, _LARGEST_MATRIX)]
    factor = next((size for size in sizes if length % size == 0), None)
    if factor is None:
        return _as_convolution(x, sign)
    rest, matrix = length // factor, _roots(factor, factor, factor, sign).astype(x.dtype)
    y = jnp.einsum("...jr,jk->...kr", x.reshape(*batch, factor, rest), matrix, precision="highest")
    y = _along_last(_times(y, _roots(factor, rest, length, sign)), sign)
    return y.swapaxes(-1, -2).reshape(x.shape)


def _as_convolution(x: jax.Array, sign: int) -> jax.Array:
    """Bluestein's algorithm, for a length with no small factor."""
    length = x.shape[-1]
    size = 2 ** math.ceil(math.log2(2 * length))
    chirp = np.exp(sign * 1j * np.pi / length * (np.arange(length) ** 2 % (2 * length)))
    wrapped = np.concatenate([chirp, np.zeros(size - 2 * length + 1), chirp[:0:-1]])
    y = _along_last(_resized(_times(x, chirp), (size,)), -1)
    y = _along_last(_times(y, np.fft.fft(wrapped.conj()) / size), 1)
    return _times(y[..., :length], chirp)
