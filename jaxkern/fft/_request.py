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
    """Stands in for the input of a transform, whose element `i` is `function(i, *args)`.

    `i` is the row-major index within one example. The function may run more than once for an
    element, so it must be pure.

    Args:
        function: A `__device__` function, `T f(size_t i, ...)`. One with cuFFT's four parameters
            takes its `dataIn`, then optionally its `callerInfo`.
        *args, **kwargs: Its further arguments, as for a launch. None is an output.
        shape: That of the input. By default it is that of the first array among the arguments.

    Raises:
        ArgumentError: If `function` is no `__device__` function. The transform checks the rest.

    Example:
        >>> cu = jk.Module("__device__ float ramp(size_t i, float slope) { return slope * i; }")
        >>> print(jk.fft.rfft(jk.fft.Load(cu.ramp, 2.0, shape=4)).real)
        [12. -4. -4.]
    """

    __module__ = "jaxkern.fft"

    def __init__(
        self, function: DeviceFunction, /, *args: Any, shape: int | Lengths = None, **kwargs: Any
    ) -> None:
        super().__init__(function, *args, **kwargs)
        self.shape = shape


class Store(Request):
    """Receives each normalised element of a transform's result, as `function(i, value, *args)`.

    It runs once for each element, in no fixed order. The transform then returns the outputs among
    the arguments, as a launch does.

    Args:
        function: A `__device__` function, `void f(size_t i, T value, ...)`. One with cuFFT's five
            parameters takes its `dataOut`, which defaults to the usual result, then optionally
            its `callerInfo`.
        *args, **kwargs: Its further arguments, as for a launch.

    Raises:
        ArgumentError: If `function` is no `__device__` function. The transform checks the rest.

    Example:
        >>> cu = jk.Module("__device__ void real(size_t i, float2 v, float* y) { y[i] = v.x; }")
        >>> print(jk.fft.rfft(jnp.arange(4.0), store=jk.fft.Store(cu.real, jk.out(3))))
        [ 6. -2. -2.]
    """

    __module__ = "jaxkern.fft"
