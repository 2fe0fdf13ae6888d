"""What a launch needs to know about a kernel, read from its PTX."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxkern._ptx import opcodes
from jaxkern._ptx.alignment import alignments as alignments
from jaxkern._ptx.flow import Flow, Use, names, reachable, references
from jaxkern._ptx.ir import Function, Variable
from jaxkern._ptx.parser import outline, parse
from jaxkern._ptx.variables import declared, only_reads, written_variables

Extent = tuple[int, int, int]


class Entry(NamedTuple):
    name: str
    parameter_sizes: tuple[int, ...]


class Bounds(NamedTuple):
    """What a kernel demands of its launches."""

    max_threads: int | None
    required_block: Extent | None
    required_cluster: Extent | None
    static_shared: int
    uses_grid_sync: bool
    grid_counts_clusters: bool = False


def entries(ptx: str) -> tuple[Entry, ...]:
    return tuple(
        Entry(function.name, tuple(parameter.size for parameter in function.parameters))
        for function in outline(ptx).functions.values()
        if function.is_entry and function.blocks
    )


def bounds(ptx: str, symbol: str) -> Bounds:
    """Every launch asks this, so instructions are parsed only where declarations do not tell."""
    module = outline(ptx)
    functions, variables = list(module.functions.values()), list(module.variables.values())
    is_alone = sum(function.is_entry for function in functions) == 1
    has_shared = any(v.space == "shared" for v in variables + _own_variables(functions))
    if "%envreg1" in ptx or (has_shared and not is_alone):
        module = parse(ptx)
        functions, variables = reachable(module, module.entry(symbol))
    entry = module.entry(symbol)
    limit = extent(entry, "maxntid")
    return Bounds(
        math.prod(limit) if limit else None,
        extent(entry, "reqntid"),
        extent(entry, "reqnctapercluster"),
        layout_size(v for v in variables + _own_variables(functions) if v.space == "shared"),
        _syncs_grid(functions),
        entry.directive("blocksareclusters") is not None,
    )


def _syncs_grid(functions: list[Function]) -> bool:
    """`grid.sync()` counts arrivals in a workspace that `%envreg1` points to, and traps if none."""
    if not any("%envreg1" in names(function) for function in functions):
        return False
    return {"trap", "atom"} <= {each.opcode for f in functions for each in f.instructions}


def extent(function: Function, name: str) -> Extent | None:
    """The sizes that a directive such as `.reqntid` gives."""
    directive = function.directive(name)
    if directive is None:
        return None
    x, y, z, *_ = (*(n for n in directive.values if isinstance(n, int)), 1, 1, 1)
    return x, y, z


def layout_size(variables: Iterable[Variable]) -> int:
    """The bytes that the variables take, one after another. Unsized arrays come last."""
    size = 0
    for variable in sorted(variables, key=lambda variable: variable.size == 0):
        size += -size % variable.align + variable.size
    return size


def writes_variables(ptx: str, symbol: str) -> frozenset[str]:
    """The `__device__` variables that the kernel may write."""
    module = outline(ptx)
    if all(
        v.space != "global" for v in declared(module.functions.values(), module.variables.values())
    ):
        return frozenset()
    return written_variables(parse(ptx), symbol)


def input_variables(ptx: str, symbol: str) -> list[str]:
    """The user's module variables that the kernel only reads, unless they start as addresses."""
    module = parse(ptx)
    written = written_variables(module, symbol)
    variables = declared((), reachable(module, module.entry(symbol))[1])
    return [v.name for v in variables if v.name not in written and not references(v)]


def may_write(ptx: str, symbol: str, parameter: int) -> bool:
    """Whether the kernel may write through a parameter that is a pointer."""
    entry = parse(ptx).entry(symbol)

    def passes(use: Use) -> bool:
        is_fetch = use.is_address and opcodes.space(use.instruction) == "param"
        return is_fetch or not (use.is_address or use.instruction.opcode == "setp")

    return not all(map(only_reads, Flow(entry).follow([entry.parameters[parameter].name], passes)))


def _own_variables(functions: Iterable[Function]) -> list[Variable]:
    return [variable for function in functions for variable in function.variables]
