"""Kernels whose result depends on the order of their threads.

What an atomic returns differs from run to run. So the launch that gives the value logs it, and the
derivatives read that log. Threads that wait for each other have no order to reverse at all.
"""

from __future__ import annotations

import dataclasses

from jaxkern._autodiff import meetings, tape, tree
from jaxkern._autodiff.activity import Activity
from jaxkern._autodiff.code import Copier
from jaxkern._autodiff.shadows import OVERFLOW
from jaxkern._autodiff.tape import Capacity, Tape
from jaxkern._autodiff.threads import Threads
from jaxkern._autodiff.tree import Loop, Memory, Node, Routine, Start, Underivable
from jaxkern._ptx import opcodes
from jaxkern._ptx.ir import Instruction

LOG = "log"
FAILED = "log overflow"  # what the launch that wrote the log gave as its `OVERFLOW`
_POLLING = frozenset(("volatile", "relaxed", "acquire"))


def check(activity: Activity) -> None:
    """Refuses a kernel whose threads wait in a loop, or whose blocks pass derivatives on."""
    threads, body = activity.threads, activity.threads.routine.body
    for loop in tree.walk(body):
        if isinstance(loop, Loop) and (poll := _poll(threads, loop)):
            reason = "This waits for another thread in a loop, which has no order to reverse."
            raise Underivable(poll.location, reason, "Use a barrier, `atomicAdd` or two launches")
    signals = (each for each in tree.instructions(body) if _signals(each, activity))
    if (signal := next(signals, None)) is None:
        return
    for name, accesses in threads.accesses.items():
        memory = activity.memories[name]
        if memory.space != "global" or not any(map(tree.stores, accesses)):
            continue
        for each in accesses:
            is_active = each.opcode == "ld" and any(map(activity.is_active, opcodes.writes(each)))
            if is_active and not threads.is_private(each):
                reason = f"Blocks may wait for each other here, to read `{memory.label or name}`."
                raise Underivable(signal.location, reason, "Split the kernel into two launches")


def _signals(instruction: Instruction, activity: Activity) -> bool:
    if instruction.opcode in ("membar", "fence"):
        return "cta" not in instruction.modifiers
    memory = activity.memories.get(tree.memory_of(instruction) or "")
    is_fresh = instruction.opcode == "atom" or not _POLLING.isdisjoint(instruction.modifiers)
    return memory is not None and memory.space == "global" and is_fresh and tree.loads(instruction)


def _poll(threads: Threads, loop: Loop) -> Instruction | None:
    """The access by which a loop asks, again and again, what another thread has done."""
    if any(map(meetings.is_barrier, tree.instructions(loop.body))):
        return None
    unseen, pending = tree.defined_in(loop), [loop.again]
    while pending:
        if (register := pending.pop()) not in unseen:
            continue
        unseen.remove(register)
        source = threads.integers.definitions[register]
        if isinstance(source, Loop):
            pending += [each.next for each in source.carried if each.register == register]
        elif isinstance(source, Instruction):
            if source.opcode == "ld" and not _POLLING.isdisjoint(source.modifiers):
                return source
            is_counter = "inc" in source.modifiers or "add" in source.modifiers
            if source.opcode == "atom" and (
                not is_counter or tree.value_of(source.operands[2]) == 0
            ):
                return source
            pending += tree.read(source)
    return None


def _logged(node: Node) -> int:
    is_atomic = isinstance(node, Instruction) and node.opcode == "atom"
    return tape.size_of(tree.written(node)) if is_atomic else 0


def log_size(threads: Threads, asked: int | None) -> Capacity | None:
    """None if no atomic's result is used."""
    body = threads.routine.body
    used = {register for node in tree.walk(body) for register in tree.read(node)}
    if not any(_logged(node) and used.intersection(tree.written(node)) for node in tree.walk(body)):
        return None
    return tape.capacity(threads.routine, threads.integers.trips, _logged, asked)


class _Logger(Copier):
    def __init__(self, routine: Routine, size: Capacity, replays: bool) -> None:
        super().__init__()
        self.replays, self.log = (
            replays,
            Tape(LOG, routine, size._replace(is_sure=False), self.code),
        )

    def instruction(self, old: Instruction) -> None:
        super().instruction(old)
        if _logged(old) and self.replays:
            self.bind(old, self.log.take(opcodes.writes(old)))
        elif _logged(old):
            self.log.push([self.get(result) for result in opcodes.writes(old)])


def record(routine: Routine, size: Capacity) -> Routine:
    """The routine that also gives the log, and whether that overflowed."""
    logger = _Logger(routine, size, replays=False)
    logger.nodes(routine.body)
    logger.log.check()
    memories = routine.memories | logger.log.memories(is_kept=True)
    results = (*routine.results, LOG, OVERFLOW)
    return dataclasses.replace(routine, body=logger.code.body, memories=memories, results=results)


def replay(routine: Routine, size: Capacity) -> Routine:
    """The routine that takes those two as well."""
    logger = _Logger(routine, size, replays=True)
    code = logger.code
    with code.when(code.op(1, "setp.eq.u32", code.op(32, "ld.nc.b32", tree.at(FAILED)), 0)):
        logger.nodes(routine.body)
    failed = Memory(FAILED, "global", 4, Start.GIVEN, "uint32", OVERFLOW, is_read_only=True)
    own = logger.log.memories(start=Start.GIVEN, is_read_only=True) | {FAILED: failed}
    del own[OVERFLOW]
    operands = (*routine.operands, LOG, FAILED)
    memories = routine.memories | own
    return dataclasses.replace(routine, body=code.body, memories=memories, operands=operands)
