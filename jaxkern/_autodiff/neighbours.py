"""Merges the atomic sums of a stencil, whose lanes add to each other's places.

    red.add.f32 g[i-4], a;              shfl.down a; shfl.up b;     (the warp's ends still add)
    red.add.f32 g[i+4], b;              red.add.f32 g[i], a + b + c;
    red.add.f32 g[i], c;

The memory must get nothing but sums, so that their order is free.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from jaxkern._autodiff import tree, warps
from jaxkern._autodiff.code import Copier, number
from jaxkern._autodiff.threads import Spread, Threads
from jaxkern._autodiff.tree import If, Node, Routine
from jaxkern._autodiff.values import total
from jaxkern._ptx import opcodes
from jaxkern._ptx.ir import Instruction, Register

_FURTHEST = 8  # lanes
_PLAIN = opcodes.Effect.LOADS | opcodes.Effect.STORES


def merge_neighbours(routine: Routine) -> Routine:
    if sum(each.spelling == "red.add.f32" for each in tree.instructions(routine.body)) < 2:
        return routine
    merger = _Merger(Threads(routine))
    merger.nodes(routine.body)
    return dataclasses.replace(routine, body=merger.code.body)


def _unlooped(nodes: list[Node]) -> Iterator[Instruction]:
    for node in nodes:
        if isinstance(node, If):
            yield from _unlooped(node.body)
        elif isinstance(node, Instruction):
            yield node


class _Merger(Copier):
    def __init__(self, threads: Threads) -> None:
        super().__init__()
        self.threads = threads
        self.sums = {
            name
            for name, accesses in threads.accesses.items()
            if threads.routine.memories[name].space == "global"
            and all(each.spelling == "red.add.f32" for each in accesses)
        }
        self.shifts: dict[
            int, tuple[int, Register]
        ] = {}  # of a sum, in lanes; and whether to merge
        self.centres: set[int] = set()

    def _is_row(self, node: Node) -> bool:
        """Whether it is a sum in which the lanes of a warp take adjacent places."""
        if not isinstance(node, Instruction) or tree.memory_of(node) not in self.sums:
            return False
        form = self.threads.offset(node)
        spreads = map(self.threads.spread, form.without("lane").terms)
        return form.terms.get("lane") == 4 and all(each <= Spread.WARP for each in spreads)

    def _groups(self, nodes: list[Node]) -> dict[Instruction, list[tuple[Instruction, int]]]:
        """For each sum that surely runs here, those beside it with their distances."""
        groups, taken = {}, {*self.shifts, *self.centres}
        sums = [x for x in _unlooped(nodes) if x.opcode == "red"]
        for centre in filter(self._is_row, nodes) if sums[1:] else ():
            assert isinstance(centre, Instruction)
            if id(centre) in taken:
                continue
            form, own = self.threads.offset(centre), []
            for other in filter(self._is_row, sums):
                gap = self.threads.offset(other).plus(form, -1)
                is_near = (
                    not gap.terms and gap.constant % 4 == 0 and abs(gap.constant) <= 4 * _FURTHEST
                )
                is_free = other is not centre and id(other) not in taken
                if is_near and is_free and other.operands[0][0] == centre.operands[0][0]:  # type: ignore[index]
                    own.append((other, gap.constant // 4))
            if own:
                groups[centre] = own
                taken |= {id(centre), *(id(other) for other, _ in own)}
        return groups

    def nodes(self, nodes: list[Node]) -> None:
        code, groups = self.code, self._groups(nodes) if self.sums else {}
        # A thread that may trap or meet others in between is left alone.
        if not groups or any(opcodes.effect(x) & ~_PLAIN for x in tree.instructions(nodes)):
            super().nodes(nodes)
            return
        is_full = warps.is_full(code)
        self.centres |= set(map(id, groups))
        self.shifts |= {id(x): (shift, is_full) for own in groups.values() for x, shift in own}
        super().nodes(nodes)
        for centre, own in groups.items():
            _, value = (new := self.renamed(centre)).operands
            assert isinstance(value, Register)
            with code.when(is_full):
                merged = value
                for other, shift in own:
                    merged = total(code, merged, self._received(centre, other, shift))
            code.add(new._replace(operands=(new.operands[0], code.select(is_full, merged, value))))

    def _received(self, centre: Instruction, other: Instruction, shift: int) -> Register:
        """What the lane `shift` below would have added to this lane's place."""
        code, value = self.code, self.operand(other.operands[1])
        depth = len(self.threads.context(centre).around)
        for node in reversed(self.threads.context(other).around[depth:]):
            assert isinstance(node, If)
            value = code.select(self.get(node.condition), value, number(0))
        lane = code.op(32, "add.s32", code.special("laneid"), -shift)
        theirs = warps.shuffled(code, warps.Shuffle("idx", lane, 31, warps.FULL), value)
        return code.select(code.op(1, "setp.lt.u32", lane, 32), theirs, number(0))

    def instruction(self, old: Instruction) -> None:
        code = self.code
        if id(old) in self.shifts:
            shift, is_full = self.shifts[id(old)]
            is_end = code.op(
                1, "setp.ge.u32", code.op(32, "add.s32", code.special("laneid"), shift), 32
            )
            with code.when(code.either(is_end, code.negation(is_full))):
                super().instruction(old)
        elif id(old) not in self.centres:
            super().instruction(old)
