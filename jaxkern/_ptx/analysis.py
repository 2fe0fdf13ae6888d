"""What a launch needs to know about a kernel, read from its PTX."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jaxkern._ptx import opcodes
from jaxkern._ptx.alignment import alignments as alignments
from jaxkern._ptx.flow import Flow, Key, Use, derives, names, reachable, references
from jaxkern._ptx.ir import Function, Module, Variable
from jaxkern._ptx.parser import outline, parse

Extent = tuple[int, int, int]

# PTX does not record `const`. These are the compiler's own constants: strings, virtual tables,
# the initial values of local arrays and the tables of the math library.
_CONSTANTS = ("$str", "__unnamed_", "_ZTV", "__const_$", "__const$", "__cudart_")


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


def writes_variables(ptx: str, symbol: str) -> bool:
    """Whether the kernel may write a `__device__` variable."""
    declared = outline(ptx)
    variables = [*declared.variables.values(), *_own_variables(declared.functions.values())]
    return any(map(_is_writable, variables)) and may_write_variables(parse(ptx), symbol)


def _is_writable(variable: Variable) -> bool:
    return variable.space == "global" and not variable.name.startswith(_CONSTANTS)


def may_write_variables(module: Module, symbol: str) -> bool:
    functions, variables = reachable(module, module.entry(symbol))
    variables += _own_variables(functions)
    writable = {v.name for v in variables if _is_writable(v)}
    holders = _holders(variables, writable)
    return bool(writable) and any(_writes(function, writable, holders) for function in functions)


def input_variables(ptx: str, symbol: str) -> list[str]:
    """The user's module variables that the kernel only reads, unless they start as addresses."""
    module = parse(ptx)
    spaces = ("const",) if writes_variables(ptx, symbol) else ("const", "global")
    return [
        v.name
        for v in reachable(module, module.entry(symbol))[1]
        if v.space in spaces and not v.name.startswith(_CONSTANTS) and not references(v)
    ]


def may_write(ptx: str, symbol: str, parameter: int) -> bool:
    """Whether the kernel may write through a parameter that is a pointer."""
    entry = parse(ptx).entry(symbol)

    def passes(use: Use) -> bool:
        is_fetch = use.is_address and opcodes.space(use.instruction) == "param"
        return is_fetch or not (use.is_address or use.instruction.opcode == "setp")

    return not all(map(_only_reads, Flow(entry).follow([entry.parameters[parameter].name], passes)))


def _own_variables(functions: Iterable[Function]) -> list[Variable]:
    return [variable for function in functions for variable in function.variables]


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
    addresses: set[Key] = {key for key in flow.uses if key in writable or key in holders}
    # What is loaded from a holder may be the address of another variable, or of another holder.
    held = {name for name in holders if name in addresses}
    sources: set[Key] = set(held)
    while held and sources:
        loads = (use for use in flow.follow(sources, derives) if use.is_address)
        sources = {key for use in loads for key in opcodes.writes(use.instruction)}
        sources -= addresses
        addresses |= sources
        held = {name for holder in held for name in references(holders[holder]) if name in holders}
    return not all(map(_only_reads, flow.follow(addresses, derives)))


def _only_reads(use: Use) -> bool:
    """Whether an address is only read through, or computed with."""
    instruction = use.instruction
    if use.is_address:
        return not opcodes.stores_through(instruction, use.position)
    escapes = opcodes.Effect.STORES in opcodes.effect(instruction)
    return opcodes.has_result(instruction) and not escapes
