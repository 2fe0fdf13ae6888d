"""Reverse mode: one kernel runs the forward sweep again, and then each thread retraces its path.

    ld.nc.f32 v, x[i];                  ld.nc.f32 v, x[i];
    mul.f32 w, v, v;                    ld.f32 gw, gy[i];
    st.f32 y[i], w;                     red.add.f32 gx[i], gw * v + gw * v;

Straight code finds its values in registers. An iteration of a loop computes them again, from its
index and from what it cannot compute: that is `jk.recall`ed. Once all that no cotangent needs is
dropped, the recalls that remain go on a tape. A loop that only sums leaves none.

A loop whose iterations pass no derivative to each other, such as a scatter over a row of a sparse
matrix, is retraced in its own order. It then recalls nothing, not even its length.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

from jaxkern._autodiff import arithmetic, meetings, tape, tree, warps
from jaxkern._autodiff.activity import Activity, is_sum
from jaxkern._autodiff.adjoints import Adjoints
from jaxkern._autodiff.bits import BitSlot, Move, Way, slots
from jaxkern._autodiff.code import Code, Copier, number
from jaxkern._autodiff.meetings import Meetings
from jaxkern._autodiff.shadows import Shadows
from jaxkern._autodiff.simplify import pruned
from jaxkern._autodiff.tape import Tape
from jaxkern._autodiff.threads import Spread, Threads
from jaxkern._autodiff.tree import If, Loop, Memory, Node, Routine, constant
from jaxkern._autodiff.values import Real, converted, total
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import register
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect


def reverse(
    routine: Routine,
    inputs: Sequence[str],
    outputs: Sequence[str],
    mark: str,
    asked: int | None,
    summed: Sequence[str] = (),
) -> Routine:
    """The routine that takes the cotangents of `outputs` too, and gives those of `inputs`."""
    met = meetings.arrange(routine)
    activity = Activity(met.threads, inputs)
    activity.check(outputs)
    own, ahead = Shadows(activity, mark), _ForwardSweep(met)
    adjoints = Adjoints(own, outputs, met.exits, ahead.code, summed)
    added = adjoints.memories()
    _clear(ahead.code, list(added.values()), routine.block)
    _sweep(ahead, _ReverseSweep(ahead, adjoints), [], met.threads.routine.body)
    operands = (*routine.operands, *(f"{name}{mark}" for name in outputs))
    results = tuple(f"{name}{mark}" for name in inputs)
    memories = own.others() | added
    both = Routine(ahead.code.body, memories, routine.grid, routine.block, operands, results)
    return _taped(pruned(both), met.threads, f"tape{mark}", asked)


def _clear(code: Code, memories: list[Memory], block: tuple[int, int, int]) -> None:
    """Zeroes the shadows that are no buffers."""
    for memory in memories:
        if memory.space == "global" or not memory.size:
            continue
        first, step = constant(0, 32), 4
        if memory.space == "shared":
            first, step = (
                code.op(32, "shl.b32", code.flat_index("tid", block), 2),
                4 * math.prod(block),
            )
        is_inside = code.op(1, "setp.lt.s32", first, memory.size)
        with code.when(is_inside), code.counting(first, step, memory.size) as offset:
            code.emit("st.b32", tree.at(memory.name, offset), constant(0, 32))
    if any(memory.space == "shared" for memory in memories):
        code.emit("bar.sync", 0)


def _sweep(
    ahead: _ForwardSweep, back: _ReverseSweep, before: list[Node], nodes: list[Node]
) -> None:
    """Both sweeps over `nodes`, and the reverse one over what came `before` them."""
    code, met, last = ahead.code, ahead.met, nodes[-1] if nodes else None
    if isinstance(last, If) and last in met.exits:
        ahead.nodes(nodes[:-1])
        with code.when(ahead.get(last.condition)):
            _sweep(ahead, back, before + nodes[:-1], last.body)
        return
    if met.gathers:
        code.emit("jk.finish", 0)
    ahead.nodes(nodes)
    if met.gathers:
        code.emit("jk.finish", 1)
    idled = meetings.idle(code) if met.idles else None
    with code.when(code.op(1, "jk.fits")):
        if idled is not None:
            meetings.idle_back(code, idled)
        back.retrace(before + nodes)


class _ForwardSweep(Copier):
    """The kernel as it is, but that it counts each loop's iterations."""

    def __init__(self, met: Meetings) -> None:
        super().__init__()
        self.met = met
        self.last: dict[Loop, Register] = {}  # stands for the index of a loop's last iteration

    def key(self, old: Loop) -> Hashable:
        return "forward", old

    def iteration(self, old: Loop, new: Loop) -> None:
        index = self.values[self.last.setdefault(old, register(32))] = self.code.carry(
            new, constant(0, 32)
        )
        self.nodes(old.body)
        self.code.advance(new, {index: self.code.op(32, "add.s32", index, 1)})

    def instruction(self, old: Instruction) -> None:
        if self.met.idles and meetings.is_barrier(old):
            self.code.op(1, meetings.POLL, 0, tree.TRUE)
        else:
            super().instruction(old)


class _ReverseSweep(Copier):
    """As a `Copier`, it computes an iteration's values again."""

    def __init__(self, ahead: _ForwardSweep, adjoints: Adjoints) -> None:
        super().__init__(ahead.code)
        self.ahead, self.adjoints, self.values = ahead, adjoints, ahead.values
        self.activity, self.threads = adjoints.activity, adjoints.threads
        self.cotangents: dict[BitSlot, Register] = {}
        self.current: tuple[Register, Register] | None = None  # the index, in each sweep
        self.onward: set[Loop] = set()  # those that are retraced in their own order
        nodes = list(tree.walk(self.threads.routine.body))
        self.reads = collections.Counter(r for node in nodes for r in tree.read(node))
        self.places = {id(node): place for place, node in enumerate(nodes)}

    # Values

    def _recall(self, old: Register) -> None:
        assert self.current is not None
        self.values[old] = self.code.op(old.bits, "jk.recall", self.ahead.get(old), *self.current)

    def instruction(self, old: Instruction) -> None:
        if opcodes.has_result(old) and (tree.is_pure(old) or self._is_still_there(old)):
            super().instruction(old)
        else:
            for result in opcodes.writes(old):
                self._recall(result)

    def _is_still_there(self, load: Instruction) -> bool:
        """Whether its memory was last written before its outermost loop."""
        if load.opcode != "ld" or "volatile" in load.modifiers:
            return False
        outermost = next(x for x in self.threads.context(load).around if isinstance(x, Loop))
        stores = filter(tree.stores, self.threads.accesses[tree.memory_of(load) or ""])
        return all(self.places[id(store)] < self.places[id(outermost)] for store in stores)

    def loop(self, old: Loop) -> None:
        """An inner loop is not run again, unless there is no tape to recall its results from."""
        if old in self.onward:
            super().loop(old)
            return
        for result in (self.ahead.last[old], *self._results(old)):
            self._recall(result)

    def _results(self, loop: Loop) -> list[Register]:
        """What it writes that is read after it."""
        within = collections.Counter(r for node in tree.walk([loop]) for r in tree.read(node))
        written = (result for node in tree.walk([loop]) for result in tree.written(node))
        return [result for result in written if self.reads[result] > within[result]]

    def _recompute(self, old: Loop, index: Register) -> None:
        self.current = self.ahead.get(self.ahead.last[old]), index
        for each in old.carried:
            bits, step = each.register.bits, self.threads.integers.steps.get(each.register)
            if step is None:
                self._recall(each.register)
                continue
            count, by = self.code.op(bits, f"cvt.u{bits}.u32", index), self.operand(step)
            value = self.code.op(bits, f"mad.lo.s{bits}", count, by, self.get(each.first))
            self.values[each.register] = value
        self.nodes(old.body)

    # Cotangents

    def _add(self, slot: BitSlot | None, value: Register) -> None:
        if slot and (bits := self.activity.bits(slot)):
            value = converted(self.code, value, bits)
            self.cotangents[slot] = total(self.code, self.cotangents.get(slot), value)

    def _take(self, slot: BitSlot | None, bits: int) -> Register | None:
        found = self.cotangents.pop(slot, None) if slot else None
        return found and converted(self.code, found, bits)

    def _split(self, inside: set[Register]) -> dict[BitSlot, Register]:
        """Takes out the cotangents of those registers."""
        own = [slot for slot in self.cotangents if slot.register in inside]
        return {slot: self.cotangents.pop(slot) for slot in own}

    def retrace(self, nodes: list[Node]) -> None:
        for node in reversed(nodes):
            if isinstance(node, If):
                self._retrace_branch(node)
                continue
            self.code.location = node.location
            if isinstance(node, Loop):
                (self._retrace_onward if self._goes_onward(node) else self._retrace_loop)(node)
            elif tree.memory_of(node):
                self._retrace_access(node)
            elif opcodes.effect(node) & Effect.ORDERS:
                self._mirror(node)
            elif any(map(self.activity.is_active, opcodes.writes(node))):
                self._retrace_computation(node)

    def _retrace_branch(self, old: If) -> None:
        inside, condition = tree.defined_in(old), self.get(old.condition)
        outer, self.cotangents = self.cotangents, self._split(inside)
        with self.code.when(condition):
            self.retrace(old.body)
        own, self.cotangents = self.cotangents, outer
        for slot, value in own.items():
            if slot.register not in inside:
                self._add(slot, self.code.select(condition, value, number(0, value.bits)))

    def _goes_onward(self, old: Loop) -> bool:
        """Whether its iterations may be retraced in any order, and counting down is not free."""
        if old in self.onward:
            return True
        integers = self.threads.integers
        loops = [node for node in tree.walk([old]) if isinstance(node, Loop)]
        carried = [register for loop in loops for register in tree.written(loop)]
        is_counted = all(integers.trips[loop].is_exact for loop in loops)
        if is_counted and all(register in integers.steps for register in carried):
            return False
        # No load here sees a sum made here, so the shadows that it adds to are not those it reads.
        for each in tree.instructions(old.body):
            is_scatter = each.opcode == "red" and is_sum(each)
            if not (is_scatter or tree.is_pure(each) or self._is_still_there(each)):
                return False
        results = (result for loop in loops for result in self._results(loop))
        if any(map(self.activity.is_active, (*carried, *results))):
            return False
        self.onward.update(loops)
        return True

    def _retrace_onward(self, old: Loop) -> None:
        code, outer = self.code, (self.cotangents, self.values)
        self.cotangents, self.values = {}, collections.ChainMap({}, self.values)
        with code.loop() as new:
            for each in old.carried:
                self.values[each.register] = code.carry(new, self.get(each.first))
            self.nodes(old.body)
            self.retrace(old.body)
            found = self._leave(old, new, {}, tree.defined_in(old))
            code.advance(new, {self.get(c.register): self.get(c.next) for c in old.carried})
            new.again = self.get(old.again)
        self.cotangents, self.values = outer
        for slot, value in found:
            self._add(slot, value)

    def _retrace_loop(self, old: Loop) -> None:
        code, inside, trips = self.code, tree.defined_in(old), self.threads.integers.trips[old]
        last = constant(trips.most - 1, 32) if trips.is_exact else self.get(self.ahead.last[old])
        leaving, outer = self._split(inside), (self.cotangents, self.values)
        self.cotangents, self.values = {}, collections.ChainMap({}, self.values)
        with code.loop(("reverse", old)) as new:
            index = code.carry(new, last)
            self._recompute(old, index)
            passed = self._enter(old, new, leaving)
            self.retrace(old.body)
            found = self._leave(old, new, passed, inside)
            code.advance(new, {index: code.op(32, "add.s32", index, -1)})
            new.again = code.op(1, "setp.gt.s32", index, 0)
        self.cotangents, self.values = outer
        for slot, value in found:
            self._add(slot, value)

    def _enter(
        self, old: Loop, new: Loop, leaving: dict[BitSlot, Register]
    ) -> dict[BitSlot, Register]:
        """Gives what each carried slot got in the later iteration. `leaving` is for the last."""
        passed = {}
        for each in old.carried:
            for slot in slots(each.register):
                if bits := self.activity.bits(slot):
                    following = BitSlot(each.next, slot.position)
                    first = converted(self.code, leaving.pop(following, number(0, bits)), bits)
                    passed[slot] = self.code.carry(new, first)
                    self._add(following, passed[slot])
        for slot, value in leaving.items():
            once = self.code.carry(new, value)
            self.code.advance(new, {once: number(0, value.bits)})
            self._add(slot, once)
        return passed

    def _leave(
        self, old: Loop, new: Loop, passed: dict[BitSlot, Register], inside: set[Register]
    ) -> list[tuple[BitSlot, Register]]:
        """Ends an iteration, and gives the cotangents of what was computed before the loop."""
        firsts, found = {each.register: each.first for each in old.carried}, []
        for slot, carried in passed.items():
            value = self._take(slot, carried.bits) or number(0, carried.bits)
            self.code.advance(new, {carried: value})
            found.append((BitSlot(firsts[slot.register], slot.position), value))
        for slot, value in self.cotangents.items():
            if slot.register not in inside:
                so_far = self.code.carry(new, number(0, value.bits))
                found.append((slot, total(self.code, so_far, value)))
                self.code.advance(new, {so_far: found[-1][1]})
        return found

    def _mirror(self, old: Instruction) -> None:
        if not meetings.is_barrier(old):
            self.code.add(self.renamed(old))
        else:  # Lanes that idle come to another instruction, which only this form allows.
            self.code.emit("barrier.sync" if self.ahead.met.idles else "bar.sync", 0)

    def _retrace_access(self, old: Instruction) -> None:
        is_swap, own = "exch" in old.modifiers, self.adjoints.shadows
        if old.opcode == "ld":
            for run in own.runs(self.code, self.get, old, False):
                self.adjoints.give(old, run, [self._take(slot, run.bits) for slot in run.slots])
        elif old.opcode == "st" or is_swap or is_sum(old):
            runs = own.runs(self.code, self.get, old, True)
            taken = own.runs(self.code, self.get, old, False) if is_swap else None
            for index, run in enumerate(runs):
                results = taken[index].slots if taken else [None] * len(run.slots)
                left = [self._take(slot, run.bits) or number(0, run.bits) for slot in results]
                for slot, value in zip(run.slots, self.adjoints.take(old, run, left), strict=True):
                    self._add(slot, value)

    def _retrace_computation(self, old: Instruction) -> None:
        if (moves := self.activity.mover.moves(old)) is not None:
            taken = {to: self.cotangents.pop(to, None) for to in {move.to for move in moves}}
            for move in moves:
                if (cotangent := taken[move.to]) and move.way is not Way.MANGLED:
                    self._retrace_move(old, move, cotangent)
            return
        for lane in arithmetic.lanes(old) or ():
            if lane.rule is None or lane.result.slots[-1] not in self.cotangents:
                continue
            given = self.cotangents.pop(lane.result.slots[-1])
            slopes = collections.Counter(arithmetic.slopes(self.code, self.get, old, lane))
            for (source, slope), count in slopes.items():
                if self.activity.bits(source):
                    cotangent = converted(self.code, given, slope.bits)
                    if count > 1:  # as in a square
                        cotangent = (Real(self.code, cotangent) * count).register
                    spelling = f"jk.times.f{slope.bits}"
                    self._add(source, self.code.op(slope.bits, spelling, cotangent, slope))

    def _retrace_move(self, old: Instruction, move: Move, cotangent: Register) -> None:
        code, zero = self.code, number(0, cotangent.bits)
        if not self.activity.bits(move.source):
            return
        if old.opcode == "selp":
            is_chosen = move.source.register == old.operands[1]
            pair = (cotangent, zero) if is_chosen else (zero, cotangent)
            cotangent = code.select(self.operand(old.operands[3]), *pair)
        elif old.opcode == "shfl":
            is_regular = all(self.threads.spread(x) <= Spread.WARP for x in old.operands[2:4])
            shuffle = warps.Shuffle.of(self.renamed(old))
            cotangent = warps.transposed(code, shuffle, cotangent, is_regular)
        elif move.way is Way.SIGNED:
            cotangent = arithmetic.signed_like(code, self.get, move, cotangent)
        self._add(move.source, cotangent)


def _taped(routine: Routine, threads: Threads, name: str, asked: int | None) -> Routine:
    """Each iteration ends by pushing what its reverse recalls, which starts by popping it."""
    records: dict[Hashable, list[Register]] = {}
    for node in tree.walk(routine.body):
        if isinstance(node, Loop) and isinstance(node.key, tuple) and node.key[0] == "reverse":
            index = node.carried[0].register
            own = (x for x in tree.instructions(node.body) if x.spelling == "jk.recall")
            found = [x.operands[1] for x in own if x.operands[3] == index]
            records[node.key[1]] = list(dict.fromkeys(found))  # type: ignore[arg-type]

    def pushed(node: Node) -> int:
        return tape.size_of(records.get(node, ())) if isinstance(node, Loop) else 0

    size = tape.capacity(threads.routine, threads.integers.trips, pushed, asked)
    taper = _Taper(routine, name, size, records)
    taper.nodes(routine.body)
    memories = routine.memories | taper.tape.memories()
    return dataclasses.replace(routine, body=taper.code.body, memories=memories)


class _Taper(Copier):
    def __init__(
        self,
        routine: Routine,
        name: str,
        size: tape.Capacity,
        records: dict[Hashable, list[Register]],
    ) -> None:
        super().__init__()
        self.tape, self.records = Tape(name, routine, size, self.code), records
        self.groups, group = {}, 1
        for loop, record in records.items():
            self.groups[loop], group = group, group + tape.size_of(record)
        self.popped: dict[tuple[ir.Operand, ir.Operand], Register] = {}

    def key(self, old: Loop) -> Hashable:
        return None

    def iteration(self, old: Loop, new: Loop) -> None:
        sweep, loop = old.key if isinstance(old.key, tuple) else (None, None)
        record = self.records.get(loop)
        if record and sweep == "reverse":
            values, index = self.tape.pop(record, self.groups[loop]), old.carried[0].register
            self.popped |= {(x, index): value for x, value in zip(record, values, strict=True)}
        self.nodes(old.body)
        if record and sweep == "forward":
            self.tape.push([self.get(value) for value in record], self.groups[loop])

    def instruction(self, old: Instruction) -> None:
        if old.spelling == "jk.recall":
            self.bind(old, [self.popped[old.operands[1], old.operands[3]]])
        elif old.spelling == "jk.fits":
            self.bind(old, [self.tape.check()])
        else:
            super().instruction(old)
