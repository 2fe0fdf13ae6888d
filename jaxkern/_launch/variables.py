"""A module's variables are not state: each launch finds them as the source initialises them."""

from __future__ import annotations

import warnings

from jaxkern._compile.base import Compiled, once_per_kernel
from jaxkern._ptx import analysis
from jaxkern._ptx.parser import outline
from jaxkern._ptx.variables import declared
from jaxkern._source.mangling import demangle, is_internal

_ANY = ("*",)


@once_per_kernel
def written(compiled: Compiled) -> tuple[str, ...]:
    """The symbols of the variables that the kernel may write, where "*" stands for any."""
    if compiled.ptx is not None:
        names = analysis.writes_variables(compiled.ptx, compiled.symbol)
        # ptxas renames a variable that is declared inside a function.
        return tuple(sorted(names)) if names <= outline(compiled.ptx).variables.keys() else _ANY
    return _ANY if b".nv.global" in (compiled.cubin or b"") else ()  # the name of their sections


def warn_of_unfilled(compiled: Compiled) -> None:
    """Warns of each variable that would stay zero here, where in CUDA other code fills it."""
    if compiled.ptx is None:
        return
    given = {variable.symbol for variable in compiled.variables}
    empty = {
        variable.name: variable
        for variable in declared((), outline(compiled.ptx).variables.values())
        if not (variable.initializer or variable.linkage == "extern" or variable.name in given)
        and not variable.type.endswith("ref")  # of a texture, a surface or a sampler
        and not is_internal(variable.name)
    }
    if not empty:
        return
    from jaxkern._source.fills import is_filled  # Few modules have such a variable.

    source = ";".join(text for _, text in compiled.sources)
    for symbol in analysis.input_variables(compiled.ptx, compiled.symbol):
        name = demangle(symbol)
        word = name.base.rpartition("::")[2]
        # Without the source, nothing shows that the host leaves it alone.
        if symbol in empty and (not source or is_filled(source, word, bool(empty[symbol].shape))):
            warnings.warn(
                f"{compiled.name} reads `{name}`, which has no initialiser, so it finds zeros: a "
                "launch never sees what host code or another kernel stored in a variable.\n"
                f'  Give each launch its value, with symbols={{"{name}": array}}.',
                stacklevel=1,
            )
