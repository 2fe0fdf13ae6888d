"""The public names of `jk.fft`. What they need is imported at the first transform."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxkern._errors import ArgumentError
from jaxkern._kernel import DeviceFunction, Kernel
from jaxkern._launch.arrays import describe

Sizes = Sequence[int] | None


class Request:
    """A callback with its further arguments, by position or by their C++ names."""

    def __init__(self, function: DeviceFunction, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(function, DeviceFunction):
            got = "a __global__ function" if isinstance(function, Kernel) else describe(function)
            raise ArgumentError(
                f"jk.fft.{type(self).__name__} takes a __device__ function of a jk.Module, such as "
                f"cu.name, but got {got}."
            )
        self.function, self.args, self.kwargs = function, args, kwargs

    def __repr__(self) -> str:
        return f"<jaxkern.fft.{type(self).__name__} {self.function._function.name}>"


class Load(Request):
    """Stands in for an input array of `shape`, whose element `i` is `function(i, *args)`.

    `i` is the row-major index within one example. `shape` defaults to that of the first array
    among the arguments. The function may run more than once for an element, so it must be pure.

    A callback with cuFFT's four parameters takes its `dataIn`, then optionally its `callerInfo`.
    """

    __module__ = "jaxkern.fft"

    def __init__(
        self, function: DeviceFunction, /, *args: Any, shape: int | Sizes = None, **kwargs: Any
    ) -> None:
        super().__init__(function, *args, **kwargs)
        self.shape = shape


class Store(Request):
    """Receives each normalised element of the result, as `function(i, value, *args)`.

    The transform then returns the outputs among `args`, as a launch does.

    A callback with cuFFT's five parameters takes its `dataOut`, which defaults to the usual
    result, then optionally its `callerInfo`.
    """

    __module__ = "jaxkern.fft"


def _over_axes(name: str, a: Any, s: Any, axes: Any, norm: Any, store: Any) -> Any:
    from jaxkern.fft._call import transform

    return transform(name, a, s, axes, norm, store)


def _over_axis(name: str, a: Any, n: Any, axis: Any, norm: Any, store: Any) -> Any:
    return _over_axes(name, a, None if n is None else (n,), (axis,), norm, store)


def fft(
    a: Any,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """The discrete Fourier transform, as `jax.numpy.fft.fft`. `a` may be a `Load`."""
    return _over_axis("fft", a, n, axis, norm, store)


def ifft(
    a: Any,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """The inverse transform, as `jax.numpy.fft.ifft`. `a` may be a `Load`."""
    return _over_axis("ifft", a, n, axis, norm, store)


def rfft(
    a: Any,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """The transform of real input, as `jax.numpy.fft.rfft`. `a` may be a `Load`."""
    return _over_axis("rfft", a, n, axis, norm, store)


def irfft(
    a: Any,
    n: int | None = None,
    axis: int = -1,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """The inverse transform to real values, as `jax.numpy.fft.irfft`. `a` may be a `Load`."""
    return _over_axis("irfft", a, n, axis, norm, store)


def fftn(
    a: Any,
    s: Sizes = None,
    axes: Sizes = None,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """`fft` over several axes, as `jax.numpy.fft.fftn`. `a` may be a `Load`."""
    return _over_axes("fftn", a, s, axes, norm, store)


def ifftn(
    a: Any,
    s: Sizes = None,
    axes: Sizes = None,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """`ifft` over several axes, as `jax.numpy.fft.ifftn`. `a` may be a `Load`."""
    return _over_axes("ifftn", a, s, axes, norm, store)


def rfftn(
    a: Any,
    s: Sizes = None,
    axes: Sizes = None,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """`rfft` over several axes, as `jax.numpy.fft.rfftn`. `a` may be a `Load`."""
    return _over_axes("rfftn", a, s, axes, norm, store)


def irfftn(
    a: Any,
    s: Sizes = None,
    axes: Sizes = None,
    norm: str | None = None,
    *,
    store: Store | None = None,
) -> Any:
    """`irfft` over several axes, as `jax.numpy.fft.irfftn`. `a` may be a `Load`."""
    return _over_axes("irfftn", a, s, axes, norm, store)
