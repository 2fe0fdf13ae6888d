"""Each active memory has a shadow, which holds the derivative of each of its floats.

The memory is cut into grains of 2, 4 or 8 bytes, each with at most one float's upper slot at its
end. The shadow has a float or a double for each grain, so derivatives of 16 bits are summed in 32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._autodiff import tree
from jaxkern._autodiff.activity import DTYPES, Activity, Floats, words
from jaxkern._autodiff.arithmetic import Get
from jaxkern._autodiff.bits import BitSlot
from jaxkern._autodiff.code import Code
from jaxkern._autodiff.threads import size_of
from jaxkern._autodiff.tree import Memory, Start, constant
from jaxkern._ptx import ir
from jaxkern._ptx.ir import Instruction, Register

_WIDER = {"float16": "float32", "bfloat16": "float32"}


class Shadow(NamedTuple):
    name: str
    grain: int
    bits: int


class Cells(NamedTuple):
    """Adjacent derivatives in a shadow, and the slots that they belong to."""

    place: ir.Element
    slots: list[BitSlot | None]
    bits: int

    @property
    def spelling(self) -> str:
        return f"v{len(self.slots)}.f{self.bits}" if self.slots[1:] else f"f{self.bits}"

    def each(self) -> Iterator[Cells]:
        name, (base, offset, *_) = self.place
        for index, slot in enumerate(self.slots):
            place = ir.Element(name, ir.Address(base, offset + index * self.bits // 8))
            yield Cells(place, [slot], self.bits)


class Shadows:
    """`mark` tells these shadows from those of an earlier derivative."""

    def __init__(self, activity: Activity, mark: str) -> None:
        self.activity = activity
        # Where a derivative may be loaded from. A store of a constant there must leave a zero.
        self._watched = {
            name: {
                activity.site(access, word)
                for access in activity.threads.accesses[name]
                if access.opcode in ("ld", "atom")
                for word in words(access, is_stored=False)
                if activity.bits(word.slot)
            }
            for name in activity.contents
        }
        self.of = {
            name: self._shadow(name, f"{name}{mark}")
            for name in activity.memories
            if activity.has_derivative(name)
        }

    def _shadow(self, name: str, shadow: str) -> Shadow:
        activity = self.activity
        if activity.is_typed(name):
            kind, size = DTYPES[activity.memories[name].dtype]
            return Shadow(shadow, size, 64 if kind is Floats.DOUBLE else 32)
        contents = {s: state for s, state in activity.contents[name].items() if state.kinds & 7}
        narrowest = min(
            (
                size_of(access)
                for access in activity.threads.accesses[name]
                if tree.loads(access)
                and any(activity.bits(word.slot) for word in words(access, is_stored=False))
            ),
            default=8,
        )
        grain = next(
            size
            for size in (8, 4, 2)
            if size == 2
            or (
                size <= narrowest
                and all(s.modulus % size == 0 and s.residue % size == size - 2 for s in contents)
            )
        )
        is_double = any(state.kinds & Floats.DOUBLE for state in contents.values())
        return Shadow(shadow, grain, 64 if is_double else 32)

    def memory(self, name: str, start: Start, is_kept: bool = False) -> Memory:
        own, shadow = self.activity.memories[name], self.of[name]
        dtype = _WIDER.get(own.dtype, own.dtype)
        return Memory(
            shadow.name,
            own.space if own.space in ("local", "shared") else "global",
            -(-own.size // shadow.grain) * shadow.bits // 8,
            start,
            dtype if self.activity.is_typed(name) else f"float{shadow.bits}",
            f"derivative of {own.label or ir.stem(name)}",
            narrow=own.dtype if dtype != own.dtype and self.activity.is_typed(name) else "",
            is_kept=is_kept,
        )

    def others(self) -> dict[str, Memory]:
        """The memories of the kernel that was derived. None of them is returned now."""
        every = self.activity.memories.items()
        return {n: m if n == OVERFLOW else dataclasses.replace(m, is_kept=False) for n, m in every}

    def runs(self, code: Code, get: Get, access: Instruction, is_stored: bool) -> list[Cells]:
        """The derivatives of what an access loads, or of all that it overwrites."""
        place, activity = tree.element(access), self.activity
        assert place is not None
        if (shadow := self.of.get(place.array.name)) is None:
            return []
        grain, size, is_typed = shadow.grain, size_of(access), activity.is_typed(place.array.name)
        cells: dict[int, BitSlot | None] = {}
        for word in words(access, is_stored):
            site = activity.site(access, word)
            may_end = site.modulus % grain or site.residue % grain == grain - 2
            if may_end and (is_typed or any(map(site.meets, self._watched[place.array.name]))):
                cells[word.offset // grain] = word.slot
        if not cells:
            return []
        base, offset = _scaled(code, get, place.at, shadow, size < grain)
        runs = []
        while cells:
            first = min(cells)
            count = next(n for n in (4, 2, 1) if _is_run(cells, first, n, shadow.bits))
            at = tree.at(shadow.name, base, offset + first * shadow.bits // 8, place.array.offset)
            runs.append(Cells(at, [cells.pop(first + i) for i in range(count)], shadow.bits))
        return runs


OVERFLOW = "overflow"
"""The memory that is not zero once a tape has overflowed."""


def _is_run(cells: dict[int, BitSlot | None], first: int, count: int, bits: int) -> bool:
    return count * bits <= 128 and first % count == 0 and {*range(first, first + count)} <= {*cells}


def _scaled(
    code: Code, get: Get, address: ir.Address, shadow: Shadow, rounds: bool
) -> tuple[Register | None, int]:
    """The offset in the shadow of the grain at that offset in the memory."""
    size = shadow.bits // 8
    if not isinstance(address.base, Register):
        return None, address.offset // shadow.grain * size
    base, offset, bits = get(address.base), address.offset, address.base.bits
    if rounds or size < shadow.grain:
        whole = code.op(bits, f"add.s{bits}", base, offset)
        base, offset = code.op(bits, f"and.b{bits}", whole, -shadow.grain), 0
    if size < shadow.grain:
        return code.op(bits, f"shr.u{bits}", base, 1), 0
    scale = size // shadow.grain
    base = code.op(bits, f"shl.b{bits}", base, scale.bit_length() - 1)
    rest, more = code.split(base)
    return rest, tree.signed(more + offset * scale, bits)


def load(code: Code, run: Cells, modifiers: str = "") -> list[Register]:
    templates = [constant(index, run.bits) for index in range(len(run.slots))]
    return code.emit(f"ld.{modifiers}{run.spelling}", _operand(templates), run.place)


def store(code: Code, run: Cells, values: list[Register], modifiers: str = "") -> None:
    code.emit(f"st.{modifiers}{run.spelling}", run.place, _operand(values))


def exchange(code: Code, run: Cells, values: list[Register]) -> list[Register]:
    pairs = zip(run.each(), values, strict=True)
    return [code.op(run.bits, f"atom.exch.b{run.bits}", one.place, value) for one, value in pairs]


def add(code: Code, run: Cells, values: list[Register], how: str) -> None:
    """Atomically. `how` holds the modifiers that `sums.expand` reads."""
    code.emit(f"red.{how}add.{run.spelling}", run.place, _operand(values))


def _operand(values: list[Register]) -> ir.Operand:
    return ir.Vector(tuple(values)) if values[1:] else values[0]
