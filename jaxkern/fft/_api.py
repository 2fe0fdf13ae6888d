"""The transforms of `jk.fft`. What they need is imported at the first transform."""

from __future__ import annotations

from typing import Any

from jaxkern.fft._request import Lengths, Store

Norm = str | None


def _over_axes(name: str, a: Any, s: Any, axes: Any, norm: Any, store: Any) -> Any:
    from jaxkern.fft._call import transform

    return transform(name, a, s, axes, norm, store)


def _over_axis(name: str, a: Any, n: Any, axis: Any, norm: Any, store: Any) -> Any:
    return _over_axes(name, a, None if n is None else (n,), (axis,), norm, store)


def fft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Any:
    """The discrete Fourier transform, as `jax.numpy.fft.fft`. `a` may be a `Load`."""
    return _over_axis("fft", a, n, axis, norm, store)


def ifft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Any:
    """The inverse transform, as `jax.numpy.fft.ifft`. `a` may be a `Load`."""
    return _over_axis("ifft", a, n, axis, norm, store)


def rfft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Any:
    """The transform of real input, as `jax.numpy.fft.rfft`. `a` may be a `Load`."""
    return _over_axis("rfft", a, n, axis, norm, store)


def irfft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Any:
    """The inverse transform to real values, as `jax.numpy.fft.irfft`. `a` may be a `Load`."""
    return _over_axis("irfft", a, n, axis, norm, store)


def fftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Any:
    """`fft` over several axes, as `jax.numpy.fft.fftn`. `a` may be a `Load`."""
    return _over_axes("fftn", a, s, axes, norm, store)


def ifftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Any:
    """`ifft` over several axes, as `jax.numpy.fft.ifftn`. `a` may be a `Load`."""
    return _over_axes("ifftn", a, s, axes, norm, store)


def rfftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Any:
    """`rfft` over several axes, as `jax.numpy.fft.rfftn`. `a` may be a `Load`."""
    return _over_axes("rfftn", a, s, axes, norm, store)


def irfftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Any:
    """`irfft` over several axes, as `jax.numpy.fft.irfftn`. `a` may be a `Load`."""
    return _over_axes("irfftn", a, s, axes, norm, store)
