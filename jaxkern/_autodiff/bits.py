"""Follows floats through the integer instructions that only move them.

PTX does not say what is a float: one is copied as `u32`, a pair as `b64`, and a bfloat16 becomes a
float by a shift. So a register is seen as slots of 16 bits, and a float as the slot with its sign
and exponent. Its derivative goes wherever that slot does, whole or with only its sign changed.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from jaxkern._autodiff import fold
from jaxkern._autodiff.tree import Node, value_of
from jaxkern._ptx import ir
from jaxkern._ptx.ir import Instruction, Register

_SIGN, _ALL = 0x8000, 0xFFFF


class BitSlot(NamedTuple):
    register: Register
    position: int


class Way(enum.Enum):
    COPIED = enum.auto()
    SIGNED = enum.auto()  # Its sign may differ.
    MANGLED = enum.auto()


class Move(NamedTuple):
    """A slot of a result, and one that it comes from. A slot with no move has no derivative."""

    to: BitSlot
    source: BitSlot
    way: Way


def slots(operand: ir.Operand) -> list[BitSlot]:
    """A register of 8 bits counts as one."""
    if not isinstance(operand, Register) or operand.bits == 1:
        return []
    return [BitSlot(operand, index) for index in range(max(operand.bits // 16, 1))]


_Sources = list[list[tuple[ir.Operand, int, Way]]]  # for each slot of the result


class Mover:
    def __init__(self, definitions: Mapping[Register, Node]) -> None:
        self.definitions = definitions

    def moves(self, instruction: Instruction) -> list[Move] | None:
        """None unless the instruction is one that may just move slots."""
        result, *sources = instruction.operands
        if isinstance(result, ir.Pair):
            result = result.first
        if instruction.opcode == "mov":
            return _packed(result, sources[0])
        if not (isinstance(result, Register) and sources):
            return None
        found = self._sources(instruction, result.bits // 16, sources)
        if found is None:
            return None
        return [
            Move(BitSlot(result, index), BitSlot(source, at), way)
            for index, own in enumerate(found[: result.bits // 16])
            for source, at, way in own
            if isinstance(source, Register) and 0 <= at < max(source.bits // 16, 1)
        ]

    def _sources(
        self, each: Instruction, count: int, operands: list[ir.Operand]
    ) -> _Sources | None:
        if each.opcode in ("selp", "shfl"):
            chosen = operands[: 2 if each.opcode == "selp" else 1]
            return [[(x, index, Way.COPIED) for x in chosen] for index in range(count)]
        name, kind = fold.integer_operation(each)
        if not name or fold.width(kind) < 16:
            return None
        a, values = operands[0], list(map(value_of, operands))
        if name == "cvt":
            kept = min(fold.width(kind), fold.width(each.modifiers[0])) // 16
            return [[(a, index, Way.COPIED)] for index in range(kept)] or None
        if name == "shr" and values[1] == fold.width(kind) - 1:
            return []
        if name in ("shl", "shr") and values[1] is not None and values[1] % 16 == 0:
            by = values[1] // 16 * (1 if name == "shr" else -1)
            return [[(a, index + by, Way.COPIED)] for index in range(count)]
        if name in ("bfe", "bfi") and all(v is not None and v % 16 == 0 for v in values[-2:]):
            start, length = (value // 16 for value in values[-2:])  # type: ignore[operator]
            if name == "bfe":
                return [[(a, start + index, Way.COPIED)] for index in range(length)]
            inside = range(start, start + length)
            picks = [(a, i - start) if i in inside else (operands[1], i) for i in range(count)]
            return [[(*pick, Way.COPIED)] for pick in picks]
        if name == "prmt" and values[2] is not None:
            return [_permuted(operands, values[2] >> 8 * index & 0xFF) for index in range(2)]
        if name in ("and", "or", "xor", "add"):
            return self._bitwise(name, count, *operands)
        return None

    def _bitwise(self, name: str, count: int, a: ir.Operand, b: ir.Operand) -> _Sources | None:
        left, right = self.ones(a), self.ones(b)
        if name == "add" and left & right:
            return None
        found: _Sources = []
        for index in range(count):
            mine, other = left >> 16 * index & _ALL, right >> 16 * index & _ALL
            if name == "and" and not mine & other & ~_SIGN:
                found.append([])
            elif name == "and" and value_of(b) is not None and other | _SIGN == _ALL:
                found.append([(a, index, Way.COPIED if other == _ALL else Way.SIGNED)])
            elif name != "and" and not other & ~_SIGN:
                found.append([(a, index, Way.SIGNED if other else Way.COPIED)])
            elif name != "and" and not mine & ~_SIGN:
                found.append([(b, index, Way.SIGNED if mine else Way.COPIED)])
            else:
                found.append([(a, index, Way.MANGLED), (b, index, Way.MANGLED)])
        return found

    def ones(self, operand: ir.Operand, depth: int = 0) -> int:
        """The bits that may be set."""
        if (known := value_of(operand)) is not None:
            return known % 2**128
        if not isinstance(operand, Register):
            return 2**128 - 1
        every, source = 2**operand.bits - 1, self.definitions.get(operand)
        if not isinstance(source, Instruction) or depth > 4:
            return every
        kind = source.modifiers[-1] if source.modifiers else ""
        if source.opcode == "ld":
            return every & 2 ** fold.width(kind) - 1 if kind[0] in "ub" else every
        name = "selp" if source.opcode == "selp" else fold.integer_operation(source)[0]
        if name not in ("and", "or", "xor", "selp", "shl", "shr", "cvt"):
            return every
        a, *rest = (self.ones(x, depth + 1) for x in source.operands[1:3])
        count = value_of(source.operands[-1])
        if name == "cvt":
            return every & a & 2 ** fold.width(kind) - 1 if kind[0] == "u" else every
        if name in ("shl", "shr"):
            if count is None or count > 64 or (name, kind[0]) == ("shr", "s"):
                return every
            return every & (a << count if name == "shl" else (a & every) >> count)
        return every & (a & rest[0] if name == "and" else a | rest[0])


def _packed(result: ir.Operand, source: ir.Operand) -> list[Move] | None:
    """`mov.b64 d, {a, b}` or the reverse."""
    to, origin = ir.lanes(result), ir.lanes(source)
    registers = [x for x in (*to, *origin) if isinstance(x, Register)]
    if any(x.bits < 16 for x in registers):
        return None
    whole = result if len(to) == 1 else source
    if not isinstance(whole, Register):
        return []
    count = whole.bits // 16

    def spread(items: tuple[ir.Operand, ...]) -> list[tuple[ir.Operand, int]]:
        return [(item, index) for item in items for index in range(count // len(items))]

    return [
        Move(BitSlot(a, i), BitSlot(b, j), Way.COPIED)
        for (a, i), (b, j) in zip(spread(to), spread(origin), strict=True)
        if isinstance(a, Register) and isinstance(b, Register)
    ]


def _permuted(operands: list[ir.Operand], selectors: int) -> list[tuple[ir.Operand, int, Way]]:
    """One slot of a `prmt`, by the selectors of its two bytes."""
    low, high = selectors & 0xF, selectors >> 4
    if low < 8 and low % 2 == 0 and high == low + 1:
        return [(operands[low // 4], low // 2 % 2, Way.COPIED)]
    return [(operands[byte // 4], byte // 2 % 2, Way.MANGLED) for byte in (low, high) if byte < 8]
