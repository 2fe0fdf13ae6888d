"""`jk.elementwise`: a `__device__` function of scalars as a broadcasting op."""

from __future__ import annotations

import jax

from jaxkern._arguments.arrays import describe
from jaxkern._errors import ArgumentError
from jaxkern._kernel import DeviceFunction, Kernel
from jaxkern._op.op import Op


def elementwise(function: DeviceFunction) -> Op[..., jax.Array]:
    """An op that applies a `__device__` function of scalars to arrays, as a `jax.numpy` one does.

    It broadcasts its arguments and promotes their dtypes. Its derivatives are derived from its
    code, in both modes and to any order.

    Args:
        function: A `__device__` function of a `jk.Module`, which may be a template.

    Raises:
        ArgumentError: If it is anything else, or has no fixed list of parameters.
        CompileError: If it is overloaded.

    Example:
        >>> cu = jk.Module("__device__ float cube(float x) { return x * x * x; }")
        >>> print(jk.elementwise(cu.cube)(jnp.arange(3.0)))
        [0. 1. 8.]
    """
    from jaxkern._compile.unit import SourceFunction
    from jaxkern._elementwise.function import make_op

    if isinstance(function, DeviceFunction) and isinstance(function._function, SourceFunction):
        return make_op(function)
    got = (
        f"the kernel {function._function.name}"
        if isinstance(function, Kernel)
        else describe(function)
    )
    raise ArgumentError(
        f"jk.elementwise takes a __device__ function of a Module, such as cu.f, but got {got}."
    )
