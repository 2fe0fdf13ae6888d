"""Lets threads meet at barriers and warp operations, though none exits before its reverse sweep.

The hardware counts a thread that has exited as arrived, and a kernel with an early `return` relies
on that. In order of cost, such a thread now:

- still exits, if it has done nothing that must be reversed;
- idles at each barrier until all are done, and then idles as often on the way back;
- tells its warp that it is done, so that the other lanes leave it out of their masks.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from jaxkern._autodiff import tree, warps
from jaxkern._autodiff.code import Code, Copier
from jaxkern._autodiff.threads import Spread, Threads
from jaxkern._autodiff.tree import FALSE, If, Memory, Node, Routine, Underivable, constant
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect

POLL = "barrier.red.or.pred"  # It asks whether any thread is still at work.
_LANES = "lanes"  # For each warp, a word of the lanes that are done, and one of those that wait.


class Meetings(NamedTuple):
    threads: Threads
    exits: list[If]  # The thread ends where one of these is not taken.
    idles: bool
    gathers: bool


def is_barrier(instruction: Instruction) -> bool:
    return Effect.BLOCK in opcodes.effect(instruction)


def is_idling(instruction: Instruction) -> bool:
    return instruction.spelling == POLL and instruction.operands[-1] == FALSE


def _has_mask(instruction: Instruction) -> bool:
    return (
        Effect.WARP in opcodes.effect(instruction)
        and "sync" in instruction.modifiers
        and ("aligned" not in instruction.modifiers)
    )


def arrange(routine: Routine) -> Meetings:
    if any(_is_lockstep(each, routine) for each in tree.instructions(routine.body)):
        routine = _copied(_Lockstep(routine), routine)
    threads, exits = Threads(routine), _exits(routine.body)
    gathers = bool(_partial_masks(threads, exits))
    if gathers:
        exits, memory = [], Memory(_LANES, "shared", 8 * -(-math.prod(routine.block) // 32))
        routine = dataclasses.replace(routine, memories=routine.memories | {_LANES: memory})
        threads = Threads(_copied(_Gatherer(_partial_masks(threads, [])), routine))
    barriers = [each for each in tree.instructions(threads.routine.body) if is_barrier(each)]
    idles = any(_spread(threads, each, exits) > Spread.BLOCK for each in barriers)
    for each in barriers:
        is_counting = opcodes.has_result(each)
        if len(each.operands) > 1 + 2 * is_counting:
            reason = "This barrier is for some of the block's threads, and has no mirror."
            raise Underivable(each.location, reason, "Use `__syncthreads()`")
        if idles and is_counting:
            reason = "This barrier counts threads, in a kernel where some may return early."
            raise Underivable(each.location, reason, "Keep all threads to the last barrier")
    return Meetings(threads, exits, idles, gathers)


def _copied(copier: Copier, routine: Routine) -> Routine:
    copier.nodes(routine.body)
    return dataclasses.replace(routine, body=copier.code.body)


def _meets(instruction: Instruction) -> bool:
    return bool(opcodes.effect(instruction) & (Effect.WARP | Effect.BLOCK))


def _exits(nodes: list[Node]) -> list[If]:
    """The branches that hold all the rest of the kernel, and come before anything is written."""
    last = nodes[-1] if nodes else None
    if not isinstance(last, If) or not any(map(_meets, tree.instructions(last.body))):
        return []
    if any(_meets(each) or tree.stores(each) for each in tree.instructions(nodes[:-1])):
        return []
    return [last, *_exits(last.body)]


def _spread(threads: Threads, instruction: Instruction, exits: list[If]) -> Spread:
    """Among which threads all run it, if one does."""
    around = (node for node in threads.context(instruction).around if node not in exits)
    return max(map(threads.spread, around), default=Spread.BLOCK)


def _partial_masks(threads: Threads, exits: list[If]) -> set[int]:
    """The warp operations whose mask may name a lane that will never come."""

    def is_safe(mask: ir.Operand) -> bool:
        source = threads.integers.source(mask)
        return source is not None and source.opcode == "activemask"

    return {
        id(each)
        for each in tree.instructions(threads.routine.body)
        if _has_mask(each)
        and _spread(threads, each, exits) is Spread.THREAD
        and not is_safe(each.operands[-1])
    }


def _is_lockstep(instruction: Instruction, routine: Routine) -> bool:
    memory = tree.memory_of(instruction) if "volatile" in instruction.modifiers else None
    return memory is not None and routine.memories[memory].space == "shared"


class _Lockstep(Copier):
    """Old code counts on a warp's lanes doing volatile accesses in step. This makes it so."""

    def __init__(self, routine: Routine) -> None:
        super().__init__()
        self.routine = routine

    def instruction(self, old: Instruction) -> None:
        if not _is_lockstep(old, self.routine):
            super().instruction(old)
            return
        mask = self.code.op(32, "activemask.b32")
        self.code.emit("bar.warp.sync", mask)
        super().instruction(old)
        self.code.emit("bar.warp.sync", mask)


class _Gatherer(Copier):
    def __init__(self, chosen: set[int]) -> None:
        super().__init__()
        self.chosen = chosen

    def instruction(self, old: Instruction) -> None:
        new = self.renamed(old)
        if id(old) in self.chosen:
            mask = self.code.op(32, "jk.gather", new.operands[-1])
            new = new._replace(operands=(*new.operands[:-1], mask))
        self.bind(old, self.code.add(new))


def idle(code: Code) -> Register:
    """Arrives at barriers until no thread is at work. Gives how many the others had."""
    with code.loop() as loop:
        count = code.carry(loop, constant(0, 32))
        loop.again = code.op(1, POLL, 0, FALSE)
        code.advance(loop, {count: code.op(32, "add.s32", count, 1)})
    return count


def idle_back(code: Code, count: Register) -> None:
    with code.when(code.op(1, "setp.gt.s32", count, 0)), code.counting(constant(0, 32), 1, count):
        code.emit("barrier.sync", 0)


# What `jk.finish 0`, `jk.finish 1` and `jk.gather` expand to.


def _words(code: Code, block: tuple[int, int, int]) -> tuple[ir.Element, ir.Element, Register]:
    warp = code.op(32, "shr.u32", code.flat_index("tid", block), 5)
    offset, bit = code.op(32, "shl.b32", warp, 3), code.op(32, "shl.b32", 1, code.special("laneid"))
    return tree.at(_LANES, offset), tree.at(_LANES, offset, 4), bit


def start(code: Code, block: tuple[int, int, int]) -> None:
    """The lanes that a last, short warp lacks are done from the start."""
    done, waiting, _ = _words(code, block)
    present = code.op(32, "vote.sync.ballot.b32", tree.TRUE, warps.FULL)
    with code.when(code.op(1, "setp.eq.u32", code.special("laneid"), 0)):
        code.emit("st.b32", done, code.op(32, "not.b32", present))
        code.emit("st.b32", waiting, constant(0, 32))
    code.emit("bar.warp.sync", warps.FULL)


def finish(code: Code, block: tuple[int, int, int]) -> None:
    done, _, bit = _words(code, block)
    code.emit("red.or.b32", done, bit)


def gather(code: Code, block: tuple[int, int, int], mask: Register) -> Register:
    """Waits until each lane of the mask is here or done, and gives those that are here."""
    done, waiting, bit = _words(code, block)
    here = code.op(32, "and.b32", code.op(32, "activemask.b32"), mask)
    is_short = code.op(1, "setp.ne.u32", here, mask)
    with code.when(is_short):
        code.emit("red.or.b32", waiting, bit)
        with code.loop() as loop:
            gone, come = (code.op(32, "atom.or.b32", word, 0) for word in (done, waiting))
            settled = code.op(32, "and.b32", code.op(32, "or.b32", gone, come), mask)
            loop.again = code.op(1, "setp.ne.u32", settled, mask)
        found = code.op(32, "and.b32", code.op(32, "not.b32", gone), mask)
        code.emit("bar.warp.sync", found)
        code.emit("red.and.b32", waiting, code.op(32, "not.b32", bit))
        code.emit("bar.warp.sync", found)
    return code.select(is_short, found, mask)
