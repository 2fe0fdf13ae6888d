"""What parsed PTX is made of. Names of types, spaces and modifiers carry no leading dot."""

import math
from typing import NamedTuple

Span = tuple[int, int]  # Start and end in `Module.text`.

TYPE_SIZES = {
    **{f"{kind}{bits}": bits // 8 for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "tf32": 4, "f32": 4, "f64": 8, "b128": 16},
    **{"pred": 1, "texref": 8, "samplerref": 8, "surfref": 8},
}


class Float(NamedTuple):
    """A literal as IEEE bits: 32 wide if written `0f...`, else 64."""

    bits: int
    width: int


class Name(NamedTuple):
    """A register, variable, function, label or the sink `_`, with any selector: `%tid.x`."""

    name: str
    offset: int = 0  # `table+8`
    prefix: str = ""  # "!" on a predicate, "-" in a video instruction


class Address(NamedTuple):
    """`[base+offset]`. Textures and tensor maps have more operands inside the brackets."""

    base: str | None
    offset: int = 0
    rest: "tuple[Operand, ...]" = ()


class Element(NamedTuple):
    """`array[index+offset]`, counted in elements."""

    array: str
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
Operand = int | Float | Name | Address | Element | Vector | Group | Pair


class Reference(NamedTuple):
    """The address of a variable or function, in an initialiser."""

    name: str
    offset: int = 0
    generic: bool = False  # `generic(name)`
    byte: int | None = None  # Only this byte of the address: `0xFF00(name)` is byte 1.


Value = int | Float | Reference


class Variable(NamedTuple):
    """A register, a family of registers, a parameter or a variable in memory."""

    name: str
    space: str  # reg, param, local, shared, global or const
    type: str
    lanes: int = 1  # 4 for `.v4`
    shape: tuple[int, ...] = ()  # An unsized array without an initialiser has 0 first.
    align: int = 1  # As declared, else that of the type.
    family: int | None = None  # 10 for `%r<10>`, which declares %r0 to %r9.
    linkage: str = ""  # extern, visible, weak or common
    initializer: tuple[Value, ...] = ()  # Flat, one value a scalar. What is left out is zero.
    pointee_align: int = 1  # What `.ptr .align` promises.

    @property
    def size(self) -> int:
        return TYPE_SIZES[self.type] * self.lanes * math.prod(self.shape)


class Label(NamedTuple):
    name: str
    target: int  # An index into the function's instructions, or their count.


class Targets(NamedTuple):
    """A `.branchtargets` or `.calltargets` table."""

    name: str
    names: tuple[str, ...]


class Prototype(NamedTuple):
    """A `.callprototype`."""

    name: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]


Declaration = Variable | Label | Targets | Prototype


class Scope:
    """The names declared between one pair of braces. The outermost holds the parameters too."""

    __slots__ = ("depth", "families", "names", "parent")

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.names: dict[str, Declaration] = {}
        self.families: dict[str, Variable] = {}

    def find(self, name: str) -> "tuple[Scope, Declaration] | None":
        """Where and how the function declares `name`; None for the module's and built-in names.

        The scope and the name together identify a register.
        """
        digits = min(len(name) - len(name.rstrip("0123456789")), 10)
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope, scope.names[name]
            for cut in range(digits if scope.families else 0, 0, -1):
                family = scope.families.get(name[:-cut])
                if family is not None and int(name[-cut:]) < (family.family or 0):
                    return scope, family
            scope = scope.parent
        return None


class Location(NamedTuple):
    """A `.loc`. Following `inlined_at` leads out to the function that holds the code."""

    file: int  # A key of `Module.files`.
    line: int
    column: int
    inlined_at: "Location | None" = None


class Instruction(NamedTuple):
    opcode: str  # "ld"
    modifiers: tuple[str, ...]  # ("global", "L2::128B", "v4", "f32")
    operands: tuple[Operand, ...]
    guard: Name | None  # `@%p` or `@!%p`
    scope: Scope
    location: Location | None
    start: int  # Of the guard, if there is one.
    end: int  # Past the semicolon.


class Directive(NamedTuple):
    """Such as `.maxntid 256, 1, 1`, between a function's parameters and its body."""

    values: tuple[int, ...]
    span: Span


class Function(NamedTuple):
    name: str
    is_entry: bool
    linkage: str
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, Directive]
    instructions: tuple[Instruction, ...]  # Those of nested scopes too, in order.
    scopes: tuple[Scope, ...]  # Outermost first. Empty if the function is only declared.
    span: Span
    parameter_span: Span  # With the parentheses. Empty where there are none.
    body_start: int  # Past the opening brace.


class Module(NamedTuple):
    text: str  # The source with its comments blanked, so positions are the source's.
    version: tuple[int, int]
    target: tuple[str, ...]  # ("sm_90a", "debug")
    address_size: int
    variables: dict[str, Variable]
    functions: dict[str, Function]  # The definition where there is one, else the declaration.
    aliases: dict[str, str]
    files: dict[int, str]
    sections: tuple[tuple[str, Span], ...]  # Debug sections, by name.
