"""Run your own CUDA inside JAX, under jit, vmap and grad.

`jk.Module` takes the source, and its attributes are the kernels. The examples in all docstrings
assume these imports.

Example:
    >>> import jax, jax.numpy as jnp, numpy as np
    >>> import jaxkern as jk
    >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
    >>> def twice(x):
    ...     return cu.twice(grid=1, block=1)(x, jk.out(x))
    >>> print(jax.jit(jax.vmap(twice))(jnp.arange(3.0)), jax.grad(twice)(3.0))
    [0. 2. 4.] 2.0
"""

# Each name is imported when it is first used, so a program pays only for the parts that it needs.
# __init__.pyi lists the same names for type checkers.
import importlib as _importlib

_EXPORTS = {
    "_call.registry": ["export_checks", "register"],
    "_cupy": ["from_cupy"],
    "_elementwise": ["elementwise"],
    "_errors": ["ArgumentError", "CompileError", "Error", "LaunchError", "ToolchainError"],
    "_kernel": ["DeviceFunction", "Kernel", "ctype"],
    "_arguments.markers": ["const", "inout", "out", "scratch", "tensor_map"],
    "_target.device": ["device"],
    "_target.options": ["options"],
    "_module": ["Module", "load"],
    "_op.op": ["Op", "op"],
    "_tune.results": ["Tuning"],
    "_tune.tune": ["tune"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted([*_HOMES, "fft"])


def __getattr__(name: str) -> object:
    if name == "fft":
        return _importlib.import_module("jaxkern.fft")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxkern' has no attribute {name!r}")
    value = globals()[name] = getattr(_importlib.import_module(f"jaxkern.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
