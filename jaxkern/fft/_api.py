"""The transforms of `jk.fft`. What they need is imported at the first transform."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jaxkern.fft._request import Lengths, Store

if TYPE_CHECKING:
    from jaxkern._kernel import Returned

Norm = str | None


def _over_axes(name: str, a: Any, s: Any, axes: Any, norm: Any, store: Any) -> Any:
    from jaxkern.fft._call import transform

    return transform(name, a, s, axes, norm, store)


def _over_axis(name: str, a: Any, n: Any, axis: Any, norm: Any, store: Any) -> Any:
    return _over_axes(name, a, None if n is None else (n,), (axis,), norm, store)


def fft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Returned | Any:
    """The discrete Fourier transform, as `jax.numpy.fft.fft`.

    Args:
        a: An array, or a `Load` that computes one.
        n: The length to cut the input to, or to pad it to with zeros.
        axis: The axis to transform. With a callback it must be the last.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.fft(jnp.arange(4.0)).real)
        [ 6. -2. -2. -2.]
    """
    return _over_axis("fft", a, n, axis, norm, store)


def ifft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Returned | Any:
    """The inverse transform, as `jax.numpy.fft.ifft`.

    Args:
        a: An array, or a `Load` that computes one.
        n: The length to cut the input to, or to pad it to with zeros.
        axis: The axis to transform. With a callback it must be the last.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.ifft(jnp.arange(4.0)).real)
        [ 1.5 -0.5 -0.5 -0.5]
    """
    return _over_axis("ifft", a, n, axis, norm, store)


def rfft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Returned | Any:
    """The transform of real input, as `jax.numpy.fft.rfft`.

    Args:
        a: A real array, or a `Load` that computes one.
        n: The length to cut the input to, or to pad it to with zeros.
        axis: The axis to transform. With a callback it must be the last.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.rfft(jnp.arange(4.0)).real)
        [ 6. -2. -2.]
    """
    return _over_axis("rfft", a, n, axis, norm, store)


def irfft(
    a: Any, n: int | None = None, axis: int = -1, norm: Norm = None, *, store: Store | None = None
) -> Returned | Any:
    """The inverse transform to real values, as `jax.numpy.fft.irfft`.

    Args:
        a: An array, or a `Load` that computes one.
        n: The length of the result. By default it is `2 * (m - 1)`, for `m` of the input.
        axis: The axis to transform. With a callback it must be the last.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.irfft(jnp.array([4.0, 0, 0])))
        [1. 1. 1. 1.]
    """
    return _over_axis("irfft", a, n, axis, norm, store)


def fftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Returned | Any:
    """`fft` over several axes, as `jax.numpy.fft.fftn`.

    Args:
        a: An array, or a `Load` that computes one.
        s: The lengths to cut the input to, or to pad it to with zeros.
        axes: By default all, or the last `len(s)`. With a callback, the last one, two or three.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.fftn(jnp.ones((2, 4)))[0, 0].real)
        8.0
    """
    return _over_axes("fftn", a, s, axes, norm, store)


def ifftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Returned | Any:
    """`ifft` over several axes, as `jax.numpy.fft.ifftn`.

    Args:
        a: An array, or a `Load` that computes one.
        s: The lengths to cut the input to, or to pad it to with zeros.
        axes: By default all, or the last `len(s)`. With a callback, the last one, two or three.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.ifftn(jnp.ones((2, 4)))[0, 0].real)
        1.0
    """
    return _over_axes("ifftn", a, s, axes, norm, store)


def rfftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Returned | Any:
    """`rfft` over several axes, as `jax.numpy.fft.rfftn`.

    Args:
        a: A real array, or a `Load` that computes one.
        s: The lengths to cut the input to, or to pad it to with zeros.
        axes: By default all, or the last `len(s)`. With a callback, the last one, two or three.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.rfftn(jnp.ones((2, 4))).shape)
        (2, 3)
    """
    return _over_axes("rfftn", a, s, axes, norm, store)


def irfftn(
    a: Any,
    s: Lengths = None,
    axes: Lengths = None,
    norm: Norm = None,
    *,
    store: Store | None = None,
) -> Returned | Any:
    """`irfft` over several axes, as `jax.numpy.fft.irfftn`.

    Args:
        a: An array, or a `Load` that computes one.
        s: The lengths of the result. By default the last is `2 * (m - 1)`, for `m` of the input.
        axes: By default all, or the last `len(s)`. With a callback, the last one, two or three.
        norm: "backward", which None means too, "ortho" or "forward".
        store: A `Store` that receives each result. Its outputs are then returned in their place.

    Raises:
        ArgumentError: If a length, an axis or `norm` is wrong, or a callback's arguments.
        CompileError: If a callback does not compile.

    Example:
        >>> print(jk.fft.irfftn(jnp.ones((2, 3))).shape)
        (2, 4)
    """
    return _over_axes("irfftn", a, s, axes, norm, store)
