"""What a kernel can reach, and where the values in a function come from and go."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jaxkern._ptx import ir, opcodes

Key = ir.Register | str  # A register, or any other name without its offset.
_FLAT = (ir.Register, ir.Name, ir.Float, int, bool, str, type(None))  # Other operands have parts.


def keys(operand: ir.Operand | None) -> Iterator[Key]:
    return (x if isinstance(x, ir.Register) else x.name for x in ir.leaves(operand))


def names(function: ir.Function) -> set[str]:
    """The names in the function's operands and tables, special registers too."""
    found = {name for t in function.tables if isinstance(t, ir.Targets) for name in t.names}
    pending: list[Any] = [x for each in function.instructions for x in each.operands]
    while pending:
        found.update([x.name for x in pending if type(x) is ir.Name])
        pending = [part for x in pending if type(x) not in _FLAT for part in x]
    return found


def mentions(module: ir.Module, function: ir.Function) -> set[str]:
    """The module's functions, aliases and variables that the function names."""
    used = names(function) - function.own_names()
    used.update(*map(references, function.variables))
    tables = (module.functions, module.aliases, module.variables)
    return {name for name in used if any(name in table for table in tables)}


def references(variable: ir.Variable) -> set[str]:
    return {value.name for value in variable.initializer if isinstance(value, ir.Reference)}


def reachable(module: ir.Module, entry: ir.Function) -> tuple[list[ir.Function], list[ir.Variable]]:
    """The functions and module variables that `entry` can use, through initialisers too."""
    if len(module.functions) == 1 and not module.variables:
        return [entry], []
    seen, pending = {entry.name}, [entry.name]
    while pending:
        name = pending.pop()
        if name in module.aliases:
            found = {module.aliases[name]}
        elif name in module.functions:
            found = mentions(module, module.functions[name])
        else:
            found = references(module.variables[name]) if name in module.variables else set()
        pending.extend(found - seen)
        seen |= found
    return (
        [function for name, function in module.functions.items() if name in seen],
        [variable for name, variable in module.variables.items() if name in seen],
    )


class Use(NamedTuple):
    instruction: ir.Instruction
    position: int  # Among the operands.

    @property
    def operand(self) -> ir.Operand:
        return self.instruction.operands[self.position]

    @property
    def is_address(self) -> bool:
        return isinstance(self.operand, ir.Address | ir.Element)


def derives(use: Use) -> bool:
    """Whether the result may be an address made from the one that is used."""
    return not use.is_address and use.instruction.opcode != "setp"


class Flow:
    """The definitions and uses of each name in a function, apart from those as a guard.

    Order is ignored, so answers err towards more uses.
    """

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.uses: dict[Key, list[Use]] = defaultdict(list)
        for instruction in function.instructions:
            operands = instruction.operands
            for position in range(opcodes.first_source(instruction), len(operands)):
                operand = operands[position]
                if type(operand) is ir.Register:
                    self.uses[operand].append(Use(instruction, position))
                elif type(operand) not in (int, ir.Float):
                    for key in keys(operand):
                        self.uses[key].append(Use(instruction, position))

    @functools.cached_property
    def definitions(self) -> dict[ir.Register, list[ir.Instruction]]:
        found = defaultdict(list)
        for instruction in self.function.instructions:
            for register in opcodes.writes(instruction):
                found[register].append(instruction)
        return dict(found)

    def follow(self, sources: Iterable[Key], passes: Callable[[Use], bool]) -> Iterator[Use]:
        """The uses of `sources`, and those of the results of each use that `passes` a value on."""
        seen = dict.fromkeys(sources)
        pending = list(seen)
        while pending:
            for use in self.uses.get(pending.pop(), ()):
                yield use
                for result in opcodes.writes(use.instruction) if passes(use) else ():
                    if result not in seen:
                        seen[result] = None
                        pending.append(result)
