"""Puts the tests into a kernel, and sees to it that every thread ends and reports.

A thread goes on after a fault, so it still meets the others at every barrier and shuffle.
"""

import collections

from jaxkern._ptx import control, ir, opcodes
from jaxkern._ptx.builder import Builder
from jaxkern._ptx.flow import names
from jaxkern._ptx.guards import touches
from jaxkern._ptx.guards.provenance import FOREIGN, LOOSE, Provenance
from jaxkern._ptx.guards.ranges import RangeTest, is_plainly_fine
from jaxkern._ptx.guards.record import Cause, Checkpoint, Recorder, Suspect
from jaxkern._ptx.guards.regions import GONE
from jaxkern._ptx.guards.touches import Touch
from jaxkern._ptx.opcodes import Effect

_WAITS = Effect.BLOCK | Effect.WARP
_LEAST_GROUP = 4  # Fewer accesses are tested one by one, so that the very first fault is named.


class Weaver:
    def __init__(self, entry: ir.Function, provenance: Provenance, recorder: Recorder) -> None:
        self.provenance, self.recorder, self.code = provenance, recorder, Builder()
        self.regions = provenance.regions
        self.blocks = [b._replace(label=b.label or ir.fresh("$block")) for b in entry.blocks]
        self.graph = control.graph(entry)
        self.ends = _ending_blocks(self.blocks)
        self.exits: list[str] = []  # the labels at which a thread that has faulted reports
        self.surrenders: dict[str, str | None] = {}  # where it goes once it gives up a loop
        # A thread that has ended counts as arrived, but not at these. Nor may a grid's barrier be
        # left half full, since its count lives on in the driver's memory.
        self.needs_all = any(map(_counts_threads, entry.instructions)) or "%envreg1" in names(entry)
        for each in entry.instructions:
            for address in touches.pointers(each):
                provenance.want_tag(address.base)
            if each.spelling in ("jk.free", "jk.fault.assertion"):
                provenance.want_tag(each.operands[0])

    def woven(self) -> tuple[ir.Block, ...]:
        code, heads = self.code, {head for _, head in self.graph.back_edges}
        self.recorder.start(code)
        self.provenance.start_tags(code)
        for region in self.regions.all:
            for bound in filter(None, (region.start, region.present_size)):
                code.emit("mov.b64", bound, 0)
        for index, block in enumerate(self.blocks):
            code.label(block.label, block.pragmas)
            if index in heads:
                self._watch(index)
            groups = self._groups(block)
            tested: dict[int, ir.Register] = {}
            for at, each in enumerate(block.instructions):
                # As in the interpreter, an instruction with no line of its own has the last one's.
                code.location = each.location or code.location
                if at in groups:
                    members = [block.instructions[member] for member in groups[at]]
                    tested |= dict.fromkeys(groups[at], self._test_group(members))
                self._instruction(each, tested.get(at))
                self.provenance.update_tags(code, each)
            self.recorder.tell(code)
        self._leave(None)
        self._endings()
        return code.blocks()

    def _instruction(self, each: ir.Instruction, is_fine: ir.Register | None) -> None:
        code, effect = self.code, opcodes.effect(each)
        if each.opcode == "jk":
            self._stand_in(each)
        elif Effect.JUMPS in effect:
            self._jump(each)
        else:
            is_fine = is_fine or self._test(each)
            if effect & _WAITS and each.opcode != "call":
                self.recorder.tell(code)
            if _is_barrier(each):
                self.recorder.date(code)
            if is_fine is None:
                code.add(each)
            else:
                self._only_if(each, is_fine)
            if _is_barrier(each):
                self.recorder.pass_barrier(code)

    def _groups(self, block: ir.Block) -> dict[int, list[int]]:
        """The accesses to shared memory that one test can cover, by the first of each.

        Inner loops read tiles at many fixed offsets, and a test for each would cost several times
        what they do.
        """
        found: dict[object, list[int]] = collections.defaultdict(list)
        versions: dict[object, int] = collections.Counter()
        waits = 0
        for at, each in enumerate(block.instructions):
            touch = touches.plain(each, self.provenance.is_used)
            if touch and touch.space == "shared" and not each.guard and "cas" not in each.modifiers:
                base, offset = touch.address[:2]
                if not is_plainly_fine(self.provenance, touch):
                    alike = touch.alignment, offset % touch.alignment
                    found[base, versions[base], waits, alike].append(at)
            waits += bool(opcodes.effect(each) & _WAITS)
            for result in opcodes.writes(each):
                versions[result] += 1
        return {group[0]: group for group in found.values() if len(group) >= _LEAST_GROUP}

    def _test_group(self, members: list[ir.Instruction]) -> ir.Register:
        found = [touches.plain(each, self.provenance.is_used) for each in members]
        return self._noted([touch for touch in found if touch], members, None)

    def _test(self, each: ir.Instruction) -> ir.Register | None:
        """Whether the instruction may run, or None if it always may."""
        verdict = None
        for touch in touches.touches(self.code, each, self.provenance.is_used):
            if not is_plainly_fine(self.provenance, touch):
                is_fine = self._noted([touch], [each], each.guard)
                verdict = self._both(is_fine, verdict)
        return verdict

    def _noted(
        self, found: list[Touch], members: list[ir.Instruction], guard: ir.Guard | None
    ) -> ir.Register:
        code, first = self.code, found[0]
        is_fine, region, where = RangeTest(code, self.provenance, found).verdict()
        suspects = [
            Suspect(
                each.location or code.location, t.address.offset - first.address.offset, *t[2:6]
            )
            for t, each in zip(found, members, strict=True)
        ]
        is_shared = first.space == "shared" or first.address.base in self.provenance.remote
        site = Checkpoint(Cause.ACCESS, is_shared, suspects)
        self.recorder.note(code, site, self._unless(guard, is_fine), region, where)
        return is_fine

    def _both(self, first: ir.Register, second: ir.Guard | None) -> ir.Register:
        return first if second is None else self.code.value(1, "and.pred", first, second)

    def _unless(self, guard: ir.Guard | None, is_fine: ir.Register | None) -> ir.Guard | None:
        """An instruction that does not run has no fault. None stands for false."""
        if guard is None:
            return is_fine
        if is_fine is None:
            return ir.negated(guard)
        return self.code.value(1, "or.pred", is_fine, ir.negated(guard))

    def _only_if(self, each: ir.Instruction, is_fine: ir.Register) -> None:
        code = self.code
        if Effect.WARP in opcodes.effect(each):  # All lanes must run it, or none.
            is_fine = code.value(1, "mov.pred", is_fine)
            code.emit("vote.sync.all.pred", is_fine, is_fine, -1, guard=each.guard)
        # The default comes first, since a move after a load would wait for it.
        sources = set(opcodes.reads(each))
        for result in opcodes.writes(each):
            if result not in sources:
                _default(code, result, each.guard)
        code.add(each._replace(guard=self._both(is_fine, each.guard)))

    def _fault(
        self,
        cause: Cause,
        guard: ir.Guard | None,
        region: ir.Operand = LOOSE,
        where: ir.Operand = 0,
        is_fine: ir.Register | None = None,
    ) -> None:
        site = Checkpoint(cause, False, [Suspect(self.code.location)])
        self.recorder.note(self.code, site, self._unless(guard, is_fine), region, where)

    def _stand_in(self, each: ir.Instruction) -> None:
        code, guard, first = self.code, each.guard, each.operands[0]
        match each.modifiers:
            case ("fault", "assertion"):
                self._fault(Cause.ASSERTION, guard, region=self.provenance.tag(first))
            case ("fault", "call"):
                self._fault(Cause.CALL, guard, where=first)
            case ("fault", "overflow"):
                self._fault(Cause.OVERFLOW, guard, where=first)
            case ("clean",):
                code.emit("mov.pred", first, self.recorder.clean)
            case ("enter" | "leave" as step,):
                assert isinstance(first, ir.Name)
                region = self.regions.all[self.regions.by_name[first.name]]
                assert region.present_size
                code.emit("mov.b64", region.present_size, region.size if step == "enter" else GONE)
            case ("heap",):
                code.emit("mov.b64", first, each.operands[1])
            case ("block",):
                region = self.regions.all[self.regions.by_block[id(each)]]
                assert region.start and region.present_size
                _, pointer, size = each.operands
                is_null = code.value(1, "setp.eq.u64", pointer, 0)
                code.emit("selp.b64", region.present_size, 0, size, is_null)
                code.emit("mov.b64", region.start, pointer)
                code.emit("mov.b64", first, pointer)
            case ("free",):
                self._free(code.value(64, "mov.b64", first), self.provenance.tag(first), guard)

    def _free(self, pointer: ir.Register, tag: ir.Operand, guard: ir.Guard | None) -> None:
        code, tag = self.code, self.code.value(32, "mov.b32", tag)
        is_null = code.value(1, "setp.eq.u64", pointer, 0)
        is_fine = code.value(1, "setp.eq.or.u32", tag, LOOSE, is_null)
        for number in self.regions.by_block.values():
            start, size = self.regions.all[number][-2:]
            assert isinstance(start, ir.Register) and isinstance(size, ir.Register)
            is_it = code.value(1, "setp.eq.and.u32", tag, number, ir.negated(is_null))
            is_it = code.value(1, "setp.eq.and.u64", pointer, start, is_it)
            is_it = code.value(1, "setp.ne.and.s64", size, GONE, is_it)
            code.emit("mov.b64", size, GONE, guard=self._both(is_it, guard))
            is_fine = code.value(1, "or.pred", is_fine, is_it)
        self._fault(Cause.FREE, guard, is_fine=is_fine)

    def _jump(self, each: ir.Instruction) -> None:
        if each.opcode == "trap" and not self.needs_all:
            self._fault(Cause.TRAP, each.guard)
        self.recorder.tell(self.code)
        is_end = each.opcode == "bra" and each.operands[0] in self.ends
        if (
            is_end
            or each.opcode in ("ret", "exit")
            or (each.opcode == "trap" and not self.needs_all)
        ):
            self._leave(each.guard)
        else:
            self.code.add(each)

    def _leave(self, guard: ir.Guard | None) -> None:
        """Each way out has a report of its own. If they shared one, ptxas would have the lanes
        that return early wait there for the rest, who wait for them at a barrier."""
        self.exits.append(ir.fresh("$report"))
        self.code.emit("ret", guard=self._both(self.recorder.clean, guard))
        self.code.emit("bra", ir.Name(self.exits[-1]), guard=guard)

    def _watch(self, head: int) -> None:
        """Lets a thread give up a loop that may never end, now that an access was skipped."""
        is_raised, after = self.recorder.turn(self.code), None
        if self.needs_all and not (after := self._way_out(head)):
            # To end the context is still better than to hang.
            self.code.emit("trap", guard=self.recorder.is_hopeless(self.code, is_raised))
            return
        label = ir.fresh("$surrender")
        self.surrenders[label] = after
        self.code.emit("bra", ir.Name(label), guard=is_raised)

    def _way_out(self, head: int) -> str | None:
        """Where a thread that must not end may go on after a loop, unless it meets others there."""
        inside = sorted(self.graph.loops[head].blocks) if head in self.graph.loops else []
        for each in (x for index in inside for x in self.blocks[index].instructions):
            origins = (self.provenance.of(address.base) for address in touches.pointers(each))
            is_grid_wait = "acquire" in each.modifiers and frozenset([FOREIGN]) in origins
            if is_grid_wait or _is_barrier(each) or Effect.WARP in opcodes.effect(each):
                return None
        outside = [s for index in inside for s in self.graph.successors[index] if s not in inside]
        return self.blocks[outside[-1]].label if outside else None

    def _endings(self) -> None:
        code = self.code
        for label, after in self.surrenders.items():
            code.label(label)
            self.recorder.seal(code)
            if after is None:
                self._leave(None)
            else:
                code.emit("bra", ir.Name(after))
        for label in self.exits:
            code.label(label)
            self.recorder.publish(code)
            code.emit("ret")


def _default(code: Builder, result: ir.Register, guard: ir.Guard | None) -> None:
    """What a skipped instruction gives: zero, or for a wait, that it is over."""
    if "." in result.type:  # A vector register keeps what it holds.
        return
    zero = code.value(64, "mov.b64", 0)
    if result.bits == 1:
        code.emit("setp.eq.u64", result, zero, 0, guard=guard)
    elif result.bits == 8:
        code.emit("cvt.u8.u64", result, zero, guard=guard)
    else:
        value = ir.Vector((zero, zero)) if result.bits == 128 else 0
        code.emit(f"mov.b{result.bits}", result, value, guard=guard)


def _is_barrier(each: ir.Instruction) -> bool:
    return each.opcode in ("bar", "barrier") and "warp" not in each.modifiers


def _counts_threads(each: ir.Instruction) -> bool:
    """Whether it is a barrier with a count, or reaches into a block that must not have ended."""
    if not _is_barrier(each):
        return each.opcode == "mapa"
    return len(each.operands) > (3 if "red" in each.modifiers else 1)


def _ending_blocks(blocks: list[ir.Block]) -> set[ir.Operand]:
    """The labels of those that do nothing but end the thread."""
    ends: set[ir.Operand] = set()
    is_next_an_end = True
    for block in reversed(blocks):
        if block.instructions:
            first = block.instructions[0]
            leads_out = first.opcode == "bra" and first.operands[0] in ends
            is_next_an_end = not first.guard and (leads_out or first.opcode in ("ret", "exit"))
        if is_next_an_end:
            ends.add(ir.Name(block.label))
    return ends
