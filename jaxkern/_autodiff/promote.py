"""Keeps a local array in registers, once unrolling has made all its offsets constant.

st.f32 a[4], v;
ld.f32 w, a[4];                     (w is v)
"""

from __future__ import annotations

import collections
import dataclasses

from jaxkern._autodiff import tree
from jaxkern._autodiff.arithmetic import piece
from jaxkern._autodiff.code import Copier
from jaxkern._autodiff.tree import If, Loop, Routine, constant
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register

_Cell = tuple[str, int]  # a memory, and an offset in it


def promote(routine: Routine) -> Routine:
    """The same routine if there is nothing to do."""
    accesses = collections.defaultdict(list)
    for each in tree.instructions(routine.body):
        if (name := tree.memory_of(each)) and routine.memories[name].space == "local":
            accesses[name].append(each)
    sizes = {name: found for name, own in accesses.items() if (found := _cells(own))}
    if not sizes:
        return routine
    promoter = _Promoter({(name, at): n for name, own in sizes.items() for at, n in own.items()})
    promoter.nodes(routine.body)
    return dataclasses.replace(routine, body=promoter.code.body)


def _elements(access: Instruction) -> list[tuple[int, int]]:
    place, (size, count) = tree.element(access), opcodes.access(access)
    assert place is not None
    return [(place.at.offset + lane * size, size) for lane in range(count)]


def _cells(accesses: list[Instruction]) -> dict[int, int] | None:
    """The size at each offset, such that every element is made of equal cells."""
    places = [tree.element(each) for each in accesses]
    if any(x.opcode not in ("ld", "st") for x in accesses) or any(x and x.at.base for x in places):
        return None
    elements = sorted({x for each in accesses for x in _elements(each)}, key=lambda x: -x[1])
    cells: dict[int, int] = {}
    covered: dict[int, tuple[int, int]] = {}  # the widest element around each byte
    for offset, size in elements:
        start, whole = covered.get(offset, (offset, size))
        if offset % size or (size == 1 and whole > 1):
            return None
        covered |= dict.fromkeys(range(start, start + whole), (start, whole))
        cells |= dict.fromkeys(range(start, start + whole, size), size)
    return cells


class _Promoter(Copier):
    def __init__(self, sizes: dict[_Cell, int]) -> None:
        super().__init__()
        self.sizes, self.names = sizes, {name for name, _ in sizes}
        self.cells: dict[_Cell, Register] = {}

    def _of(self, name: str, offset: int, size: int) -> list[_Cell]:
        return [(name, at) for at in range(offset, offset + size, self.sizes[name, offset])]

    def _value(self, cell: _Cell) -> Register:
        return self.cells.get(cell) or constant(0, max(8 * self.sizes[cell], 16))

    def instruction(self, old: Instruction) -> None:
        name, code = tree.memory_of(old), self.code
        if name is None or name not in self.names:
            super().instruction(old)
            return
        values = ir.lanes(old.operands[old.opcode == "st"])
        for (offset, size), value in zip(_elements(old), values, strict=True):
            cells, bits = self._of(name, offset, size), max(8 * size, 16)
            if old.opcode == "st":
                whole = self.operand(value)
                if isinstance(whole, int) or whole.bits != bits:
                    whole = code.op(bits, f"cvt.u{bits}.u{8 * size}", whole)
                for index, cell in enumerate(cells):
                    self.cells[cell] = piece(code, whole, bits // len(cells), index)
            elif isinstance(value, Register):
                parts = tuple(map(self._value, cells))
                whole = code.op(bits, f"mov.b{bits}", ir.Vector(parts)) if parts[1:] else parts[0]
                if value.bits != 8 * size:
                    sign = "s" if old.modifiers[-1][0] == "s" else "u"
                    whole = code.op(value.bits, f"cvt.{sign}{value.bits}.{sign}{8 * size}", whole)
                self.values[value] = whole

    def branch(self, old: If) -> None:
        before = dict(self.cells)
        super().branch(old)
        for cell, value in self.cells.items():
            if before.get(cell, value) != value:
                self.cells[cell] = self.code.select(self.get(old.condition), value, before[cell])

    def iteration(self, old: Loop, new: Loop) -> None:
        stores = (x for x in tree.instructions(old.body) if x.opcode == "st")
        changed = [
            cell
            for store in stores
            if (name := tree.memory_of(store)) in self.names
            for element in _elements(store)
            for cell in self._of(name or "", *element)
        ]
        carried = {cell: self.code.carry(new, self._value(cell)) for cell in dict.fromkeys(changed)}
        self.cells |= carried
        self.nodes(old.body)
        self.code.advance(new, {register: self.cells[cell] for cell, register in carried.items()})
