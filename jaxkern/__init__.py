"""Run your own CUDA inside JAX, under jit, vmap and grad."""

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
