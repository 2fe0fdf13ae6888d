"""Which of a module's variables a kernel may write, and which it only reads."""

import functools
import re
from collections.abc import Iterable

from jaxkern._ptx import opcodes
from jaxkern._ptx.flow import Flow, Key, Use, derives, reachable, references
from jaxkern._ptx.ir import Function, Module, Variable

# PTX does not record `const`. These are the compiler's own constants (strings, virtual tables, the
# initial values of local arrays, the tables of the math library) and those of CUDA's headers.
_CONSTANT = re.compile(
    r"\$str|__unnamed_|_ZTV|__const_?\$|__cudart_"
    r"|_ZN(\d+_INTERNAL_\w+?)?(4cuda(3std|3__|3ptx|5tiles)|3cub\d|6thrust\d|18cooperative_groups)"
)

KEPT_OFFSET = "%jaxkern_fault_offset"
"""A guarded kernel stores this register for its report. Nothing is reached through it."""


def declared(functions: Iterable[Function], variables: Iterable[Variable]) -> list[Variable]:
    """Those of the module's variables and of the functions' own that a user's code may set."""
    own = (variable for function in functions for variable in function.variables)
    return [
        variable
        for variable in (*variables, *own)
        if variable.space in ("global", "const") and not _CONSTANT.match(variable.name)
    ]


@functools.lru_cache(maxsize=4)
def written_variables(module: Module, symbol: str) -> frozenset[str]:
    """The variables that the kernel may write. One whose address gets out of sight counts."""
    functions, variables = reachable(module, module.entry(symbol))
    writable = {v.name for v in declared(functions, variables) if v.space == "global"}
    if not writable:
        return frozenset()
    own = [variable for function in functions for variable in function.variables]
    targets = {v.name: references(v) for v in variables + own if v.space in ("global", "const")}
    written: set[str] = set()
    for flow in map(Flow, functions):
        for name in targets.keys() & flow.uses.keys():
            written |= _written_from(flow, name, targets)
    return frozenset(written & writable)


def _written_from(flow: Flow, name: str, targets: dict[str, set[str]]) -> set[str]:
    """What the function may write through `name`, or through the addresses that it starts with."""
    sources: set[Key] = {name}
    names = {name}
    seen: set[Key] = set()
    while names and sources:
        seen |= sources
        uses = list(flow.follow(sources, _may_give_address))
        if not all(only_reads(use) and not _is_returned(flow.function, use) for use in uses):
            # Past the first load, a loop may have followed any number of addresses.
            return _closure({name} if name in sources else targets[name], targets)
        names = {target for each in names for target in targets.get(each, ()) if target in targets}
        loads = (use.instruction for use in uses if use.is_address)
        sources = {register for load in loads for register in opcodes.writes(load)}
        sources -= seen
    return set()


def _may_give_address(use: Use) -> bool:
    results = opcodes.writes(use.instruction)
    return derives(use) and not (results and results[0].name.startswith(KEPT_OFFSET))


def _closure(names: set[str], targets: dict[str, set[str]]) -> set[str]:
    found, pending = set(names), list(names)
    while pending:
        new = targets.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return found


def only_reads(use: Use) -> bool:
    """Whether an address is only read through, or computed with."""
    instruction = use.instruction
    if use.is_address:
        return not opcodes.stores_through(instruction, use.position)
    escapes = opcodes.Effect.STORES in opcodes.effect(instruction)
    return opcodes.has_result(instruction) and not escapes


def _is_returned(function: Function, use: Use) -> bool:
    results = [result.operand for result in function.results]
    return any(register in results for register in opcodes.writes(use.instruction))
