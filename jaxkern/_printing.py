"""How modules and kernels print.

A notebook or a debugger prints whatever it holds. So this reads only the text or the symbols, runs
no compiler, and shows the fault of a source that cannot be read where using it would raise.
"""

from __future__ import annotations

from collections.abc import Iterator

from jaxkern._binary.unit import BinaryUnit
from jaxkern._compile.base import Unit
from jaxkern._compile.unit import SourceUnit
from jaxkern._errors import Error
from jaxkern._source.declarations import Declaration
from jaxkern._source.tokens import join

_MOST_NAMES = 10
_MOST_LINES = 50


def summary(unit: Unit) -> str:
    """A module on one line."""
    try:
        names = list(unit.names())
    except Error as error:
        return f"<jaxkern.Module that cannot be read: {str(error).splitlines()[0]}>"
    return f"<jaxkern.Module with {', '.join(_first(names, _MOST_NAMES)) or 'no functions'}>"


def listing(unit: Unit) -> str:
    """A module with a line for each declaration. Kernels come first, since helpers may be many."""
    lines = [line for group in declarations(unit).values() for line in group]
    lines.sort(key=lambda line: "global__" not in line)
    if not lines:
        return summary(unit)
    return "\n  ".join(["jaxkern.Module with", *_first(lines, _MOST_LINES)])


def declarations(unit: Unit) -> dict[str, list[str]]:
    """The C++ heads of each function, by its qualified name."""
    found: dict[str, dict[str, None]] = {}
    try:
        for name, text in _heads(unit):
            found.setdefault(name, {})[text] = None
    except Error:
        return {}
    return {name: list(texts) for name, texts in found.items()}


def _heads(unit: Unit) -> Iterator[tuple[str, str]]:
    unit = getattr(unit, "unit", unit)  # CuPy's wraps one of the two below.
    if isinstance(unit, SourceUnit):
        # Not by `unit.function`, which asks the compiler about an `#if` that is in doubt.
        for scan in unit._scans():
            for name in list(scan.functions):
                for declaration in scan.overloads(name):
                    yield name, _written(scan.stream.texts, declaration)
    elif isinstance(unit, BinaryUnit):
        declared = declarations(unit.declarations) if unit.declarations else {}
        for symbol, full in unit.symbols.items():
            types = ", ".join(map(repr, unit.code.kernels[symbol]))
            for text in declared.get(full.base, [f"__global__ void {full}({types})"]):
                yield full.base, text


def _written(texts: list[str], declaration: Declaration) -> str:
    """Its head after preprocessing, with the namespaces that it stands in."""
    start, stop = declaration.parameters.start, declaration.parameters.stop
    before = texts[declaration.first : start - 1]
    if before[-1:] == [declaration.name] and not declaration.owner:
        before[-1] = declaration.qualified_name
    return join([*before, *texts[start - 1 : stop + 1]])


def _first(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]
