"""Forward mode: beside each active float, in registers and in memory, the kernel has its tangent.

    ld.nc.f32 v, x[i];                  ld.nc.f32 v, x[i];          ld.nc.f32 dv, dx[i];
    mul.f32 w, v, v;                    mul.f32 w, v, v;            dw = v * dv + v * dv
    st.f32 y[i], w;                                                 st.f32 dy[i], dw;

Control flow stays as it is. Values that no tangent needs are dropped afterwards.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxkern._autodiff import arithmetic, shadows, tree, warps
from jaxkern._autodiff.activity import Activity, is_sum
from jaxkern._autodiff.arithmetic import Lane
from jaxkern._autodiff.bits import BitSlot, Move, Way, slots
from jaxkern._autodiff.code import Copier, float_of, number
from jaxkern._autodiff.shadows import Cells, Shadows
from jaxkern._autodiff.threads import Threads
from jaxkern._autodiff.tree import Loop, Routine, Start
from jaxkern._autodiff.values import Real, converted, total
from jaxkern._ptx import opcodes
from jaxkern._ptx.ir import Instruction, Register

_FLAT = frozenset(("min", "max", "sat", "relu", "hypot", "norm3d", "norm4d", "times"))
_FAR = 4.0  # No function has saturated nearer to zero.


def forward(routine: Routine, inputs: Sequence[str], outputs: Sequence[str], mark: str) -> Routine:
    """The routine that takes the tangents of `inputs` too, and gives those of `outputs`."""
    activity = Activity(Threads(routine), inputs)
    activity.check(outputs)
    own = Shadows(activity, mark)
    memories = own.others() | _memories(own, outputs)
    operands = (*routine.operands, *(own.of[name].name for name in inputs))
    results = tuple(f"{name}{mark}" for name in outputs)
    body = _Tangents(own).build(routine)
    return Routine(body, memories, routine.grid, routine.block, operands, results)


def seeded(routine: Routine, seed: int) -> Routine:
    """The routine in which each `jk.slope` of that number is a derivative in its `jk.seed`.

    A negative number takes plain products, which give the same slope or else NaN.
    """
    activity = Activity(Threads(routine), (), seed)
    activity.check(())
    own = Shadows(activity, f"'{seed}s")
    memories = routine.memories | _memories(own, ())
    return dataclasses.replace(routine, body=_Tangents(own).build(routine), memories=memories)


def _memories(own: Shadows, outputs: Sequence[str]) -> dict[str, tree.Memory]:
    found = []
    for name in own.of:
        start = own.activity.memories[name].start
        if start is Start.GIVEN and name not in own.activity.inputs:
            start = Start.ZERO
        found.append(own.memory(name, start, name in outputs))
    return {memory.name: memory for memory in found}


class _Tangents(Copier):
    def __init__(self, own: Shadows) -> None:
        super().__init__()
        self.shadows, self.activity = own, own.activity
        self.tangents: dict[BitSlot | None, Register] = {}

    def build(self, routine: Routine) -> list[tree.Node]:
        self.nodes(routine.body)
        return self.code.body

    def tangent(self, slot: BitSlot | None, bits: int) -> Register:
        return converted(self.code, self.tangents.get(slot) or number(0, bits), bits)

    def _set(self, slot: BitSlot | None, value: Register) -> None:
        if bits := self.activity.bits(slot):
            self.tangents[slot] = converted(self.code, value, bits)

    def loop(self, old: Loop) -> None:
        carried = [(c, s) for c in old.carried for s in slots(c.register) if self.activity.bits(s)]
        self._firsts = [
            (each, slot, self.tangent(BitSlot(each.first, slot.position), self.activity.bits(slot)))
            for each, slot in carried
        ]
        super().loop(old)

    def iteration(self, old: Loop, new: Loop) -> None:
        carried = [(c, slot, self.code.carry(new, first)) for c, slot, first in self._firsts]
        self.tangents.update({slot: register for _, slot, register in carried})
        self.nodes(old.body)
        following = {
            r: self.tangent(BitSlot(c.next, slot.position), r.bits) for c, slot, r in carried
        }
        self.code.advance(new, following)

    def instruction(self, old: Instruction) -> None:
        is_mine = old.opcode == "jk" and tree.value_of(old.operands[-1]) == self.activity.seed
        if is_mine and old.modifiers[0] in ("seed", "slope"):
            self._end(old)
            return
        super().instruction(old)
        if tree.memory_of(old):
            self._access(old)
        elif any(map(self.activity.is_active, opcodes.writes(old))):
            self._computation(old)

    def _end(self, old: Instruction) -> None:
        result, source, _ = old.operands
        assert isinstance(result, Register)
        if old.modifiers[0] == "seed":
            self.values[result] = self.operand(source)
            self._set(slots(result)[-1], number(1, result.bits))
        else:
            self.values[result] = self.tangent(slots(source)[-1], result.bits)

    def _computation(self, old: Instruction) -> None:
        if (moves := self.activity.mover.moves(old)) is not None:
            for move in moves:
                if self.activity.bits(move.to) and move.way is not Way.MANGLED:
                    self._move(old, move)
            return
        for lane in arithmetic.lanes(old) or ():
            if lane.rule is None or not self.activity.bits(lane.result.slots[-1]):
                continue
            found = None
            for source, slope in arithmetic.slopes(self.code, self.get, old, lane):
                if source in self.tangents:
                    found = total(self.code, found, self._product(old, lane, source, slope))
            if found is not None:
                self._set(lane.result.slots[-1], found)

    def _product(self, old: Instruction, lane: Lane, source: BitSlot, slope: Register) -> Register:
        """The source's tangent times the slope. A zero tangent stays zero."""
        tangent = Real(self.code, self.tangent(source, slope.bits))
        factor, seed = Real(self.code, slope), self.activity.seed
        # Reverse mode skips a cotangent that a zero slope has made. So that the two agree, a zero
        # slope here stops a tangent that is infinite. Seeds have no reverse mode to agree with.
        if seed is None or float_of(tangent.register) is not None or float_of(slope) in (0, 1):
            return tangent.apply("jk.times.either", factor).register
        if seed < 0:
            own = self.code.definitions.get(slope)
            if own is not None and own.spelling.startswith("jk.times"):  # The rule's own product.
                factor = Real(
                    self.code, self.code.op(slope.bits, f"mul.f{slope.bits}", *own.operands[1:])
                )
            return (tangent * factor).register
        with_either = tangent.apply("jk.times.either", factor).register
        with_first = tangent.apply("jk.times", factor).register
        return self.code.select(self._is_flat(old, lane, source), with_either, with_first)

    def _is_flat(self, old: Instruction, lane: Lane, source: BitSlot) -> Register:
        """Whether a zero slope there means that the result has stopped depending on the source.

        So it does in a maximum, and far out, where `tanh(exp(x))` has saturated. At a stationary
        point, as in `cos(sqrt(x))` at 0, zero times infinity may be any number.
        """
        name = old.modifiers[0] if old.opcode == "jk" else old.opcode
        if name in _FLAT or not _FLAT.isdisjoint(old.modifiers):
            return tree.TRUE
        floats = [part for part in lane.sources if part.slots]
        own = next(part for part in floats if part.slots[-1] == source)
        is_far = arithmetic.real(self.code, self.get, own).apply("abs").compare("geu", _FAR)
        if name not in ("pow", "fast_pow"):
            return is_far
        other = arithmetic.real(self.code, self.get, floats[own is floats[0]])
        return self.code.either(is_far, other.compare("eq", 0))

    def _move(self, old: Instruction, move: Move) -> None:
        code, bits = self.code, self.activity.bits(move.to)
        if old.opcode == "selp":
            _, *choices, condition = old.operands
            pair = (self.tangent(BitSlot(x, move.to.position), bits) for x in choices)  # type: ignore[arg-type]
            tangent = code.select(self.operand(condition), *pair)
        else:
            tangent = self.tangent(move.source, bits)
        if old.opcode == "shfl":
            tangent = warps.shuffled(code, warps.Shuffle.of(self.renamed(old)), tangent)
        elif move.way is Way.SIGNED:
            tangent = arithmetic.signed_like(code, self.get, move, tangent)
        self._set(move.to, tangent)

    def _access(self, old: Instruction) -> None:
        if old.opcode not in ("ld", "st", "atom", "red"):
            return
        modifiers = "".join(f"{m}." for m in old.modifiers if m in ("nc", "volatile"))
        runs = self.shadows.runs(self.code, self.get, old, old.opcode != "ld")
        taken = (
            self.shadows.runs(self.code, self.get, old, False) if "exch" in old.modifiers else []
        )
        for index, run in enumerate(runs):
            values = [self.tangent(slot, run.bits) for slot in run.slots]
            if old.opcode == "ld":
                self._set_all(run, shadows.load(self.code, run, modifiers))
            elif old.opcode == "st":
                shadows.store(self.code, run, values, modifiers)
            elif taken:
                self._set_all(taken[index], shadows.exchange(self.code, run, values))
            elif is_sum(old):
                how = "together." if "together" in old.modifiers else ""
                for one, value in zip(run.each(), values, strict=True):
                    if one.slots[0] in self.tangents:
                        self.code.emit(f"red.{how}add.{one.spelling}", one.place, value)

    def _set_all(self, run: Cells, values: list[Register]) -> None:
        for slot, value in zip(run.slots, values, strict=True):
            self._set(slot, value)
