"""What a kernel can reach, and where the values in a function go."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxkern._errors import CompileError
from jaxkern._ptx.syntax import (
    TYPE_SIZES,
    Address,
    Declaration,
    Element,
    Function,
    Group,
    Instruction,
    Module,
    Name,
    Operand,
    Pair,
    Reference,
    Scope,
    Targets,
    Variable,
    Vector,
)

_WORD = re.compile(r"[\w$%]+", re.ASCII)
_LANES = {"v2": 2, "v4": 4, "v8": 8}
_WITHOUT_RESULT = frozenset(("bra", "brx", "call", "nanosleep", "stackrestore"))


def find_entry(module: Module, symbol: str) -> Function:
    entry = module.functions.get(symbol)
    if entry is None or not (entry.is_entry and entry.scopes):
        raise CompileError(f"The PTX defines no kernel `{symbol}`.")
    return entry


def body(module: Module, function: Function) -> str:
    return module.text[function.body_start : function.span[1]]


def opcodes(function: Function) -> set[str]:
    return {instruction.opcode for instruction in function.instructions}


def declarations(function: Function) -> Iterator[Declaration]:
    return (declaration for scope in function.scopes for declaration in scope.names.values())


def mentions(module: Module, function: Function) -> set[str]:
    """The module's functions, aliases and variables that the function names."""
    tables = (module.functions, module.aliases, module.variables)
    words = set(_WORD.findall(body(module, function)))
    candidates = {word for table in tables for word in words & table.keys()}
    if not candidates:
        return candidates
    # A word may also be an opcode, or a name of the function's own.
    operands = {
        (each.scope, operand) for each in function.instructions for operand in each.operands
    }
    found = {
        name
        for scope, operand in operands
        for name in names(operand)
        if name in candidates and scope.find(name) is None
    }
    listed = (name for d in declarations(function) if isinstance(d, Targets) for name in d.names)
    return found | candidates.intersection(listed)


def references(variable: Variable) -> set[str]:
    return {value.name for value in variable.initializer if isinstance(value, Reference)}


def reachable(module: Module, entry: Function) -> tuple[list[Function], list[Variable]]:
    """The functions and module variables that `entry` can use, through initialisers too."""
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


def space(instruction: Instruction) -> str | None:
    """The first state space that the instruction names."""
    for modifier in instruction.modifiers:
        name = modifier.partition("::")[0]
        if name in ("param", "global", "shared", "local", "const"):
            return name
    return None


def access(instruction: Instruction) -> tuple[int, int]:
    """The bytes in one element of a load, store or atomic, and the number of elements."""
    sizes = [TYPE_SIZES[name] for name in instruction.modifiers if name in TYPE_SIZES]
    lanes = [_LANES[name] for name in instruction.modifiers if name in _LANES]
    return max(sizes, default=16), max(lanes, default=1)


def names(operand: Operand) -> Iterator[str]:
    """Without selectors such as `.x`."""
    match operand:
        case Name(name):
            yield name.partition(".")[0]
        case Address(base, _, rest):
            yield from names(Vector((Name(base), *rest) if base else rest))
        case Element(array, at):
            yield array
            yield from names(at)
        case Vector(items) | Group(items):
            for item in items:
                yield from names(item)
        case Pair(first, second):
            yield from names(Vector((first, second)))


def identity(scope: Scope, name: str) -> Hashable:
    """What tells a name from its namesakes in other scopes: the name itself, if it is outermost."""
    found = scope.find(name) if scope.parent else None
    return (found[0], name) if found and found[0].parent else name


def has_result(instruction: Instruction) -> bool:
    first = instruction.operands[:1]
    return bool(first) and (
        isinstance(first[0], Name | Vector | Pair) and instruction.opcode not in _WITHOUT_RESULT
    )


def results(instruction: Instruction) -> set[Hashable]:
    written = names(instruction.operands[0]) if has_result(instruction) else ()
    return {identity(instruction.scope, name) for name in written}


class Use(NamedTuple):
    instruction: Instruction
    position: int  # Among the operands.

    @property
    def operand(self) -> Operand:
        return self.instruction.operands[self.position]

    @property
    def is_address(self) -> bool:
        return isinstance(self.operand, Address | Element)


def derives(use: Use) -> bool:
    """Whether the result may be an address made from the one that is used."""
    return not use.is_address and use.instruction.opcode != "setp"


class Flow:
    """The uses of each name in a function. Order is ignored, so answers err towards more uses."""

    def __init__(self, function: Function) -> None:
        self.uses: dict[Hashable, list[Use]] = defaultdict(list)
        for instruction in function.instructions:
            for position in range(has_result(instruction), len(instruction.operands)):
                for name in names(instruction.operands[position]):
                    self.uses[identity(instruction.scope, name)].append(Use(instruction, position))

    def follow(self, sources: Iterable[Hashable], passes: Callable[[Use], bool]) -> Iterator[Use]:
        """The uses of `sources`, and those of the results of each use that `passes` a value on."""
        seen = set(sources)
        pending = list(seen)
        while pending:
            for use in self.uses.get(pending.pop(), ()):
                yield use
                if passes(use):
                    found = results(use.instruction) - seen
                    pending.extend(found)
                    seen |= found
