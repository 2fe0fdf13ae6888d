"""The IR: a module of functions, each a list of basic blocks of instructions.

All of it is immutable, so a parsed module is shared and a pass builds a new one. There are no
scopes: a name means one thing in its function. A register carries its type, so none is declared.
Names of types, spaces and modifiers have no leading dot.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxkern._errors import CompileError

TYPE_SIZES = {
    **{f"{kind}{bits}": bits // 8 for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "tf32": 4, "f32": 4, "f64": 8, "b128": 16},
    **{"f32x2": 8, "pred": 1, "texref": 8, "samplerref": 8, "surfref": 8},
}

_serials = itertools.count()


def fresh(hint: str) -> str:
    """A name that no other is. No PTX spells `?`, and the printer numbers these names anew."""
    return f"{stem(hint)}?{next(_serials)}"


def stem(name: str) -> str:
    """The name without what `fresh` added, which differs between processes."""
    return name.partition("?")[0]


class Float(NamedTuple):
    """A literal as IEEE bits: 32 wide if written `0f...`, else 64."""

    bits: int
    width: int


class Register(NamedTuple):
    name: str
    type: str  # "b32", "pred", or for a vector register "v4.f32"

    @property
    def bits(self) -> int:
        """Of one lane. A predicate has one."""
        return 1 if self.type == "pred" else 8 * TYPE_SIZES[self.type.rpartition(".")[2]]


class Name(NamedTuple):
    """A variable, a function, a label, a special register such as `%tid.x`, or the sink `_`."""

    name: str
    offset: int = 0  # `table+8`


class Modified(NamedTuple):
    """`!p`, `v.x`, `r+4`, or `-r.b0` in a video instruction."""

    base: Register | Name
    prefix: str = ""
    selector: str = ""
    offset: int = 0


class Address(NamedTuple):
    """`[base+offset]`. Textures and tensor maps have more operands inside the brackets."""

    base: Register | Name | Modified | None
    offset: int = 0
    rest: "tuple[Operand, ...]" = ()
    unified: bool = False


class Element(NamedTuple):
    """`array[index+offset]`"""

    array: Name
    at: Address


class Vector(NamedTuple):
    """`{a, b}`"""

    items: "tuple[Operand, ...]"


class Group(NamedTuple):
    """`(a, b)`: the results or the arguments of a call."""

    items: "tuple[Operand, ...]"


class Pair(NamedTuple):
    """`a|b`: two results."""

    first: "Operand"
    second: "Operand"


# An integer literal or constant expression is a Python int, from -2**63 to 2**64 - 1.
Operand = int | Float | Register | Name | Modified | Address | Element | Vector | Group | Pair
Guard = Register | Modified | Name  # A name only in faulty PTX.
SINK = Name("_")


def negated(guard: Guard) -> Guard:
    if isinstance(guard, Modified):
        return guard.base
    return Modified(guard, "!")


def leaves(operand: Operand | None) -> Iterator[Register | Name]:
    """The registers and names in an operand."""
    if isinstance(operand, Register | Name):
        yield operand
    elif isinstance(operand, Modified):
        yield operand.base
    elif isinstance(operand, Address):
        for item in (operand.base, *operand.rest):
            yield from leaves(item)
    elif isinstance(operand, Vector | Group):
        for item in operand.items:
            yield from leaves(item)
    elif isinstance(operand, Pair | Element):
        for item in operand:
            yield from leaves(item)


def substituted(operand: Operand, change: Callable[[Register | Name], Operand]) -> Operand:
    """The operand with `change` applied to each register and name in it."""
    match operand:
        case Register() | Name():
            return change(operand)
        case Modified(base):
            return operand._replace(base=change(base))  # type: ignore[arg-type]
        case Address(base, _, rest):
            rest = tuple([substituted(item, change) for item in rest])
            return operand._replace(base=base and substituted(base, change), rest=rest)  # type: ignore[arg-type]
        case Vector(items) | Group(items):
            return type(operand)(tuple([substituted(item, change) for item in items]))
        case Pair(first, second) | Element(first, second):
            return type(operand)(substituted(first, change), substituted(second, change))  # type: ignore[arg-type]
    return operand


def lanes(operand: Operand) -> tuple[Operand, ...]:
    """The items of a vector, or else the operand alone."""
    return operand.items if isinstance(operand, Vector) else (operand,)


class Location(NamedTuple):
    """A `.loc`. Following `inlined_at` leads out to the function that holds the code."""

    file: int  # A key of `Module.files`.
    line: int
    column: int
    inlined_at: "Location | None" = None
    function: str = ""  # Where a debug section has the inlined function's name.


class Instruction(NamedTuple):
    opcode: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "L2::128B", "v4", "f32")
    operands: tuple[Operand, ...]
    guard: Guard | None = None  # `@%p` or `@!%p`
    location: Location | None = None
    pragmas: tuple[str, ...] = ()  # Such as "used_bytes_mask 15", which speak of this instruction.

    @property
    def spelling(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    def renamed(self, change: Callable[[Register | Name], Operand]) -> "Instruction":
        """With `change` applied to each register and name, read or written."""
        operands = tuple([substituted(operand, change) for operand in self.operands])
        guard = self.guard and substituted(self.guard, change)
        return Instruction(self.opcode, self.modifiers, operands, guard, *self[4:])  # type: ignore[arg-type]


class Block(NamedTuple):
    """Only its last instruction may branch. Unless that always does, the next block follows."""

    label: str  # Empty where nothing leads to it by name.
    instructions: tuple[Instruction, ...]
    pragmas: tuple[str, ...] = ()  # "nounroll", on the head of a loop


class Reference(NamedTuple):
    """The address of a variable or function, in an initialiser."""

    name: str
    offset: int = 0
    generic: bool = False  # `generic(name)`
    byte: int | None = None  # Only this byte of the address: `0xFF00(name)` is byte 1.


Value = int | Float | Reference


class Variable(NamedTuple):
    """A parameter or a variable in memory. A function's parameter may be in the space `reg`."""

    name: str
    space: str  # reg, param, local, shared, global or const
    type: str
    lanes: int = 1  # 4 for `.v4`
    shape: tuple[int, ...] = ()  # An unsized array without an initialiser has 0 first.
    align: int = 1  # As declared, else that of the type.
    linkage: str = ""  # extern, visible, weak or common
    initializer: tuple[Value, ...] = ()  # Flat, one value a scalar. What is left out is zero.
    pointee_align: int = 1  # What `.ptr .align` promises.
    # No pass looks into these, so they stay as they were written.
    attribute: str = ""  # `.attribute(.managed)`
    pointer: str = ""  # `.ptr .global .align 16`
    sampler: str = ""  # `{ width = 4 }`, the initialiser of an opaque type

    @property
    def size(self) -> int:
        return TYPE_SIZES[self.type] * self.lanes * math.prod(self.shape)

    @property
    def operand(self) -> Register | Name:
        """How an instruction names it."""
        if self.space != "reg":
            return Name(self.name)
        return Register(self.name, f"v{self.lanes}.{self.type}" if self.lanes > 1 else self.type)


class Directive(NamedTuple):
    """Such as `.maxntid 256, 1, 1`, between a function's parameters and its body."""

    name: str
    values: tuple[int | str, ...] = ()


class Targets(NamedTuple):
    """A table for an indirect branch or call."""

    name: str
    kind: str  # branchtargets or calltargets
    names: tuple[str, ...]


class Prototype(NamedTuple):
    """A `.callprototype`."""

    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: tuple[Directive, ...]


class Function(NamedTuple):
    name: str
    is_entry: bool
    linkage: str = ""
    results: tuple[Variable, ...] = ()
    parameters: tuple[Variable, ...] = ()
    directives: tuple[Directive, ...] = ()
    variables: tuple[Variable, ...] = ()  # Those in memory that its body declares.
    tables: tuple[Targets | Prototype, ...] = ()
    blocks: tuple[Block, ...] = ()  # None if the function is only declared. The first starts it.
    attribute: str = ""

    @property
    def instructions(self) -> Iterator[Instruction]:
        return itertools.chain.from_iterable(block.instructions for block in self.blocks)

    def directive(self, name: str) -> Directive | None:
        return next((each for each in self.directives if each.name == name), None)

    def own_names(self) -> set[str]:
        """The names that it declares, which hide the module's."""
        declared = (*self.results, *self.parameters, *self.variables, *self.tables)
        return {each.name for each in declared} | {block.label for block in self.blocks}


class Alias(NamedTuple):
    name: str
    function: str


class File(NamedTuple):
    number: int
    path: str
    text: str  # The whole directive.


class Verbatim(NamedTuple):
    """A debug section or a pragma of the module."""

    name: str  # ".debug_info" or ".pragma"
    text: str


Item = Function | Variable | Alias | File | Verbatim


@dataclasses.dataclass(frozen=True, eq=False)
class Module:
    version: tuple[int, int]
    target: tuple[str, ...]  # ("sm_90a", "debug")
    address_size: int
    items: tuple[Item, ...]  # In order, which decides what may name what, and ptxas's layout.

    @functools.cached_property
    def functions(self) -> dict[str, Function]:
        """The definition where there is one, else the declaration."""
        found = [item for item in self.items if isinstance(item, Function)]
        return {f.name: f for f in found} | {f.name: f for f in found if f.blocks}

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        found = [item for item in self.items if isinstance(item, Variable)]
        return {v.name: v for v in found} | {v.name: v for v in found if v.linkage != "extern"}

    @functools.cached_property
    def aliases(self) -> dict[str, str]:
        return {item.name: item.function for item in self.items if isinstance(item, Alias)}

    @functools.cached_property
    def files(self) -> dict[int, str]:
        return {item.number: item.path for item in self.items if isinstance(item, File)}

    def entry(self, symbol: str) -> Function:
        entry = self.functions.get(symbol)
        if entry is None or not (entry.is_entry and entry.blocks):
            raise CompileError(f"The PTX defines no kernel `{symbol}`.")
        return entry

    def with_items(self, items: Iterable[Item]) -> "Module":
        return dataclasses.replace(self, items=tuple(items))

    def with_functions(self, *functions: Function) -> "Module":
        """With these in place of their namesakes, whose earlier declarations follow suit."""
        new = {function.name: function for function in functions}

        def replaced(item: Item) -> Item:
            if not isinstance(item, Function) or item.name not in new:
                return item
            if item.blocks:
                return new[item.name]
            return item._replace(parameters=new[item.name].parameters)

        return self.with_items(map(replaced, self.items))
