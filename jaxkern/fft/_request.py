"""`jk.fft.Load` and `jk.fft.Store`: a callback with its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxkern._arguments.arrays import describe
from jaxkern._errors import ArgumentError
from jaxkern._kernel import DeviceFunction, Kernel

Lengths = Sequence[int] | None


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
        self, function: DeviceFunction, /, *args: Any, shape: int | Lengths = None, **kwargs: Any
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
