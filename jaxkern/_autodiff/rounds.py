"""Unrolls a loop in which a whole warp adds to one place, so that a round of iterations sums once.

    do {                                while (j >= 8) {
      red.together.add g[j], f(j);        v0 = f(j); ... v7 = f(j - 7); j -= 8;
    } while (j-- > 0);                    red.add g[the lane's own j], the warp's sum of its v;
                                        }
                                        the loop as it was, for the 1 to 8 that are left

Alone, each iteration waits for a chain of five shuffles, and sends an atomic. ptxas does not unroll
such a loop, and could not merge the sums if it did.
"""

from __future__ import annotations

import dataclasses

from jaxkern._autodiff import sums, tree, warps
from jaxkern._autodiff.activity import is_sum
from jaxkern._autodiff.code import Copier
from jaxkern._autodiff.linear import is_outside
from jaxkern._autodiff.threads import Spread, Threads, size_of
from jaxkern._autodiff.tree import Carried, Loop, Routine, value_of
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect

_LONGEST = 8  # iterations
_MOST_HELD = 128  # bytes that wait in a thread's registers: a float for each lane
_LARGEST = 768  # instructions, once unrolled
_LONGEST_STRIDE = 2**20  # bytes, so that a round's offsets fit in its instructions


def sum_in_rounds(routine: Routine) -> Routine:
    if not any(_warp_sums(node) for node in tree.walk(routine.body) if isinstance(node, Loop)):
        return routine
    unroller = _Unroller(Threads(routine))
    unroller.nodes(routine.body)
    return dataclasses.replace(routine, body=unroller.code.body)


def _warp_sums(loop: Loop) -> list[Instruction]:
    """Those that each iteration makes, and that may wait since nothing in the loop can tell."""
    own = [x for x in loop.body if isinstance(x, Instruction) and "together" in x.modifiers]
    if not own or any(isinstance(node, Loop) for node in tree.walk(loop.body)):
        return []
    body = list(tree.instructions(loop.body))
    if any(opcodes.effect(each) & ~(Effect.LOADS | Effect.STORES) for each in body):
        return []
    seen = {tree.memory_of(each) for each in body if not (each.opcode == "red" and is_sum(each))}
    return [each for each in own if tree.memory_of(each) not in seen]


class _Unroller(Copier):
    def __init__(self, threads: Threads) -> None:
        super().__init__()
        self.threads = threads
        self.held: dict[int, list[Instruction]] = {}  # a round's copies of each sum
        self.places: dict[int, ir.Element] = {}  # of accesses that move by a constant stride

    def _countdown(self, loop: Loop) -> Carried | None:
        """The index of a reverse loop, if it is the same in all lanes."""
        integers = self.threads.integers
        test = integers.source(loop.again)
        if test is None or test.spelling != "setp.gt.s32" or value_of(test.operands[2]) != 0:
            return None
        index = next((each for each in loop.carried if each.register == test.operands[1]), None)
        if index is None or integers.steps.get(index.register) != -1:
            return None
        return index if self.threads.spread(index.register) <= Spread.WARP else None

    def loop(self, old: Loop) -> None:
        own, index = _warp_sums(old), self._countdown(old)
        most = min(
            _LONGEST,
            _MOST_HELD // max(sum(map(size_of, own)), 1),
            _LARGEST // max(len(list(tree.walk(old.body))), 1),
        )
        if not own or index is None or most < 2:
            super().loop(old)
            return
        code, length = self.code, 1 << most.bit_length() - 1
        enters = code.op(1, "setp.ge.s32", self.get(index.first), length)
        if not self.threads.has_whole_warps(old):
            # If all 32 lanes are here they all make every round, since they share the index.
            enters = code.both(enters, warps.is_full(code))
        with code.when(enters):
            reached = self._rounds(old, index, own, length)
        # The last iteration is always the old loop's, so what is read after it needs no care.
        rest = []
        for each, value in zip(old.carried, reached, strict=True):
            first = code.select(enters, value, self.get(each.first))
            self.values[first] = first
            rest.append(each._replace(first=first))
        super().loop(dataclasses.replace(old, carried=rest))

    def _rounds(
        self, old: Loop, index: Carried, own: list[Instruction], length: int
    ) -> list[Register]:
        """Gives what the carried registers have come to."""
        code, strides = self.code, self._strides(old)
        with code.loop() as new:
            values = carried = [code.carry(new, self.get(each.first)) for each in old.carried]
            self.held = {id(each): [] for each in own}
            for _ in range(length):
                self.values.update(zip(tree.written(old), values, strict=True))
                self.nodes(old.body)
                values = [self.get(each.next) for each in old.carried]
                for access, written, stride in strides:
                    place = self.places.get(id(access)) or self.operand(written)
                    moved = place.at._replace(offset=place.at.offset + stride)
                    self.places[id(access)] = place._replace(at=moved)
            for copies in self.held.values():
                code.location = copies[0].location
                sums.add_by_warp(code, copies)
            self.held, self.places = {}, {}
            code.advance(new, dict(zip(carried, values, strict=True)))
            new.again = code.op(1, "setp.ge.s32", self.get(index.next), length)
        return values

    def _strides(self, loop: Loop) -> list[tuple[Instruction, ir.Element, int]]:
        """The accesses whose copies can share one address, each with its own constant offset."""
        found, inside = [], tree.defined_in(loop)
        for node in loop.body:
            if isinstance(node, Instruction) and (place := tree.element(node)):
                terms = self.threads.offset(node).terms
                is_steady = all(is_outside(atom, loop, inside) for atom in terms)
                if is_steady and abs(stride := terms.get(loop, 0)) < _LONGEST_STRIDE:
                    found.append((node, place, stride))
        return found

    def instruction(self, old: Instruction) -> None:
        new = self.renamed(old)
        if place := self.places.get(id(old)):
            operands = (place if isinstance(x, ir.Element) else x for x in new.operands)
            new = new._replace(operands=tuple(operands))
        if id(old) in self.held:
            self.held[id(old)].append(new)
        else:
            self.bind(old, self.code.add(new))
