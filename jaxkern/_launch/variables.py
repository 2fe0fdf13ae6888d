"""A module's variables are not state: each launch finds them as the source initialises them."""

from __future__ import annotations

from jaxkern._compile.base import Compiled
from jaxkern._compile.mangling import demangle
from jaxkern._ptx import analysis

_ANY = ("*",)
# Where there is no PTX to read, only names tell what is never written: strings, tables of the
# compiler and of the math library, and the empty objects that come with CUDA's headers.
_CONSTANTS = ("$str", "__unnamed_", "__const", "__cudart_", "vtable", "__jk::")
_LIBRARIES = ("cuda::", "thrust::", "cub::")


def written(compiled: Compiled) -> tuple[str, ...]:
    """The symbols of the variables that the kernel may write, where "*" stands for any."""
    if compiled.ptx is not None:
        return _ANY if analysis.writes_variables(compiled.ptx, compiled.symbol) else ()
    if compiled.cubin is None or b".nv.global" not in compiled.cubin:  # the sections' names
        return ()
    from jaxkern._compile import cubin

    sizes = cubin.read(compiled.cubin, compiled.name).variables
    return tuple(symbol for symbol, size in sizes.items() if not _is_constant(symbol, size))


def _is_constant(symbol: str, size: int) -> bool:
    name = demangle(symbol).base
    return name.startswith(_CONSTANTS) or (size == 1 and name.startswith(_LIBRARIES))
