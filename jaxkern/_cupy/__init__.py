"""`jk.from_cupy`. jaxkern compiles the source itself, so CuPy takes no part in a launch."""

from __future__ import annotations

import sys
from typing import Any

from jaxkern._arguments.arrays import describe
from jaxkern._errors import ArgumentError
from jaxkern._kernel import Kernel
from jaxkern._launch.call import Dispatcher
from jaxkern._module import module_of


def from_cupy(obj: Any) -> Any:
    """The `Kernel` of a `RawKernel` or a `cupyx.jit.rawkernel`, or the `Module` of a `RawModule`.

    jaxkern compiles the source itself, so CuPy takes no part in a launch.

    Args:
        obj: CuPy's object. The types of a `cupyx.jit.rawkernel` come from the arguments of each
            launch.

    Raises:
        ArgumentError: For anything else, such as an `ElementwiseKernel`.

    Example:
        >>> import cupy
        >>> raw = cupy.RawKernel('extern "C" __global__ void put(int* y) { *y = 7; }', "put")
        >>> print(jk.from_cupy(raw)(1, 1)(jk.out(1)))
        [7]
    """
    from jaxkern._cupy.python import PythonFunction
    from jaxkern._cupy.raw import RawUnit
    from jaxkern._source.mangling import demangle

    if _is_a(obj, "cupy", "RawModule"):
        return module_of(RawUnit.of(obj))
    if _is_a(obj, "cupy", "RawKernel"):
        # A kernel from `RawModule.get_function` knows only its symbol.
        name = obj.name if obj.code is None else str(demangle(obj.name))
        return module_of(RawUnit.of(obj))[name]
    if _is_a(obj, "cupyx.jit._interface", "_JitRawKernel"):
        return Kernel(PythonFunction(obj), Dispatcher())
    raise ArgumentError(
        "jk.from_cupy takes a cupy.RawKernel, a cupy.RawModule or a cupyx.jit.rawkernel, but got "
        f"{describe(obj)}.\n  For an ElementwiseKernel, write a __device__ function for "
        "jk.elementwise."
    )


def _is_a(obj: Any, module: str, name: str) -> bool:
    """Whoever holds such an object has imported its module."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))
