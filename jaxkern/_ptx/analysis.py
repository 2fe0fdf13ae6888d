"""What a launch needs to know about a kernel, read from its PTX."""

import math
import re
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jaxkern._ptx.alignment import alignments as alignments
from jaxkern._ptx.flow import (
    Flow,
    Use,
    body,
    declarations,
    derives,
    find_entry,
    has_result,
    identity,
    opcodes,
    reachable,
    references,
    results,
    space,
)
from jaxkern._ptx.parser import parse
from jaxkern._ptx.syntax import Function, Module, Variable

Extent = tuple[int, int, int]

# PTX does not record `const`. These are the compiler's own constants: strings, virtual tables,
# the initial values of local arrays and the tables of the math library.
_CONSTANTS = ("$str", "__unnamed_", "_ZTV", "__const_$", "__const$", "__cudart_")
_READERS = frozenset(("ld", "ldu", "cp", "wmma", "tex", "tld4"))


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
        for function in parse(ptx).functions.values()
        if function.is_entry and function.scopes
    )


def bounds(ptx: str, symbol: str) -> Bounds:
    module = parse(ptx)
    entry = find_entry(module, symbol)
    functions, variables = reachable(module, entry)
    variables += _own_variables(functions)
    limit = extent(entry, "maxntid")
    return Bounds(
        math.prod(limit) if limit else None,
        extent(entry, "reqntid"),
        extent(entry, "reqnctapercluster"),
        layout_size(v for v in variables if v.space == "shared"),
        _syncs_grid(module, functions),
        "blocksareclusters" in entry.directives,
    )


def _syncs_grid(module: Module, functions: list[Function]) -> bool:
    """`grid.sync()` counts arrivals in a workspace that `%envreg1` points to, and traps if none."""
    if not any("%envreg1" in body(module, function) for function in functions):
        return False
    return {"trap", "atom"} <= set().union(*map(opcodes, functions))


def extent(function: Function, directive: str) -> Extent | None:
    if directive not in function.directives:
        return None
    x, y, z, *_ = (*function.directives[directive].values, 1, 1, 1)
    return x, y, z


def layout_size(variables: Iterable[Variable]) -> int:
    """The bytes that the variables take, one after another. Unsized arrays come last."""
    size = 0
    for variable in sorted(variables, key=lambda variable: variable.size == 0):
        size += -size % variable.align + variable.size
    return size


def writes_variables(ptx: str, symbol: str) -> bool:
    """Whether the kernel may write a `__device__` variable."""
    if not re.search(r"\B\.global\b", ptx):  # None is declared, so no body needs parsing.
        return False
    module = parse(ptx)
    functions, variables = reachable(module, find_entry(module, symbol))
    variables += _own_variables(functions)
    writable = {
        v.name for v in variables if v.space == "global" and not v.name.startswith(_CONSTANTS)
    }
    holders = _holders(variables, writable)
    return bool(writable) and any(_writes(function, writable, holders) for function in functions)


def input_variables(ptx: str, symbol: str) -> list[str]:
    """The user's module variables that the kernel only reads, unless they start as addresses."""
    module = parse(ptx)
    spaces = ("const",) if writes_variables(ptx, symbol) else ("const", "global")
    return [
        v.name
        for v in reachable(module, find_entry(module, symbol))[1]
        if v.space in spaces and not v.name.startswith(_CONSTANTS) and not references(v)
    ]


def may_write(ptx: str, symbol: str, parameter: int) -> bool:
    """Whether the kernel may write through a parameter that is a pointer."""
    entry = find_entry(parse(ptx), symbol)

    def passes(use: Use) -> bool:
        is_fetch = use.is_address and space(use.instruction) == "param"
        return is_fetch or not (use.is_address or use.instruction.opcode == "setp")

    return not all(map(_only_reads, Flow(entry).follow([entry.parameters[parameter].name], passes)))


def _own_variables(functions: list[Function]) -> list[Variable]:
    return [d for function in functions for d in declarations(function) if isinstance(d, Variable)]


def _holders(variables: list[Variable], targets: set[str]) -> dict[str, Variable]:
    """The variables whose initial values lead to one of `targets`."""
    holders_of: dict[str, list[str]] = {}
    for variable in variables:
        for name in references(variable):
            holders_of.setdefault(name, []).append(variable.name)
    holders: set[str] = set()
    pending = list(targets)
    while pending:
        found = set(holders_of.get(pending.pop(), ())) - holders
        holders |= found
        pending.extend(found)
    return {variable.name: variable for variable in variables if variable.name in holders}


def _writes(function: Function, writable: set[str], holders: dict[str, Variable]) -> bool:
    flow = Flow(function)
    addresses: set[Hashable] = {key for key in flow.uses if key in writable or key in holders}
    addresses |= {
        identity(scope, variable.name)
        for scope in function.scopes[1:]
        for variable in scope.names.values()
        if isinstance(variable, Variable) and variable.space == "global"
    }
    # What is loaded from a holder may be the address of another variable, or of another holder.
    held = {name for name in holders if name in addresses}
    sources: set[Hashable] = set(held)
    while held and sources:
        loads = (use for use in flow.follow(sources, derives) if use.is_address)
        sources = {key for use in loads for key in results(use.instruction)} - addresses
        addresses |= sources
        held = {name for holder in held for name in references(holders[holder]) if name in holders}
    return not all(map(_only_reads, flow.follow(addresses, derives)))


def _only_reads(use: Use) -> bool:
    instruction = use.instruction
    if instruction.opcode in ("prefetch", "prefetchu"):
        return True
    if use.is_address:
        return use.position > 0 and instruction.opcode in _READERS
    return has_result(instruction) and instruction.opcode != "atom"
