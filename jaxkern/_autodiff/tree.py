"""A kernel as a tree of branches and loops, in which each register is written once.

A register may be read after the `If` or the `Loop` that wrote it. It then has the value of the
last iteration, and an arbitrary one where the branch was not taken, so paths merge by `selp`.
No instruction has a guard. An access names its memory: `ld.f32 r, x[offset+8]`, in bytes.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect


@dataclasses.dataclass(eq=False)
class If:
    condition: Register
    body: list[Node]


class Carried(NamedTuple):
    """A register that is `first` in a loop's first iteration, and then the last one's `next`."""

    register: Register
    first: Register
    next: Register


@dataclasses.dataclass(eq=False)
class Loop:
    """The body runs once, and once more for as long as it leaves `again` true."""

    carried: list[Carried]
    body: list[Node]
    again: Register
    location: ir.Location | None
    key: Hashable = None  # lets a pass find it again in a copy


Node = Instruction | If | Loop


class Start(enum.Enum):
    GIVEN = "given"  # by an operand, a parameter or an initialiser
    ZERO = "zero"
    ANY = "any"


@dataclasses.dataclass(frozen=True)
class Memory:
    """A buffer, a variable or a parameter. In the space `reg` it is one word of a thread's own."""

    name: str
    space: str
    size: int
    start: Start = Start.ANY
    dtype: str = "uint8"  # of a buffer
    label: str = ""  # for messages
    variable: ir.Variable | None = None  # None for a buffer, and for what a derivative adds
    narrow: str = ""  # the dtype of 16 bits that it stands for, if it is a wider derivative
    is_read_only: bool = False
    is_kept: bool = False  # whether the launch returns it


@dataclasses.dataclass(frozen=True)
class Routine:
    """One launch. `operands` and `results` name the memories that it takes and gives."""

    body: list[Node]
    memories: dict[str, Memory]
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    operands: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def threads(self) -> int:
        return math.prod(self.grid) * math.prod(self.block)


class Underivable(Exception):
    """Why a kernel has no derivative, where, and what to change in it."""

    def __init__(self, location: ir.Location | None, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.location, self.reason, self.advice = location, reason, advice


def constant(value: int, bits: int) -> Register:
    """A register that nothing writes. Unlike a literal, it fits every instruction and type."""
    return Register(f"#{value % 2**bits:x}", "pred" if bits == 1 else f"b{bits}")


TRUE, FALSE = constant(1, 1), constant(0, 1)


def value_of(operand: ir.Operand | None) -> int | None:
    """The bits of a constant."""
    if type(operand) is Register:
        return int(operand.name[1:], 16) if operand.name[0] == "#" else None
    return operand if isinstance(operand, int) else None


def signed(value: int, bits: int) -> int:
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """In order, a branch or a loop before what is in it."""
    stack = [iter(nodes)]
    while stack:
        for node in stack[-1]:
            yield node
            if not isinstance(node, Instruction):
                stack.append(iter(node.body))
                break
        else:
            stack.pop()


def instructions(nodes: Iterable[Node]) -> Iterator[Instruction]:
    return (node for node in walk(nodes) if isinstance(node, Instruction))


def written(node: Node) -> list[Register]:
    """By the node itself, and not by those in it."""
    if isinstance(node, Instruction):
        return opcodes.writes(node)
    return [each.register for each in node.carried] if isinstance(node, Loop) else []


def read(node: Node) -> list[Register]:
    """By the node itself, and not by those in it."""
    if isinstance(node, Instruction):
        return list(opcodes.reads(node))
    if isinstance(node, If):
        return [node.condition]
    return [node.again, *(register for each in node.carried for register in each[1:])]


def defined_in(node: Node) -> set[Register]:
    return {register for each in walk([node]) for register in written(each)}


def element(instruction: Instruction) -> ir.Element | None:
    """The place that it accesses."""
    return next((x for x in instruction.operands[:2] if type(x) is ir.Element), None)


def memory_of(instruction: Instruction) -> str | None:
    place = element(instruction)
    return place.array.name if place else None


def at(memory: str, offset: Register | None = None, more: int = 0, group: int = 0) -> ir.Element:
    """A place in a memory. Accesses of different groups are known never to meet."""
    return ir.Element(ir.Name(memory, group), ir.Address(offset, more))


def stores(instruction: Instruction) -> bool:
    return Effect.STORES in opcodes.effect(instruction)


def loads(instruction: Instruction) -> bool:
    """Whether it brings something from memory into a register."""
    return Effect.LOADS in opcodes.effect(instruction) and opcodes.has_result(instruction)


_STEADY = ("%tid", "%ctaid", "%lane")


def is_pure(instruction: Instruction) -> bool:
    """Whether the same thread gets the same result whenever it runs it on the same operands."""
    effect = opcodes.effect(instruction)
    if effect == Effect.LOADS:
        return "nc" in instruction.modifiers
    source = instruction.operands[-1] if instruction.operands else None
    if type(source) is ir.Name and source.name[0] == "%":
        return source.name.startswith(_STEADY)
    return not effect


def retyped(instruction: Instruction, spelling: str, *operands: ir.Operand) -> Instruction:
    """Another instruction from the same line."""
    opcode, *modifiers = spelling.split(".")
    return Instruction(opcode, tuple(modifiers), operands, None, instruction.location)
