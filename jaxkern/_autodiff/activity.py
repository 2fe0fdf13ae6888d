"""Finds what is active: the floats, in registers and in memory, that depend on chosen inputs.

Each slot (see `bits`) has a set of kinds, which is empty if it is not active. What is made from an
active float by an instruction with no rule is `LOST`. That is harmless in a comparison, an index
or an integer output, and an error if it reaches a float that is wanted.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxkern._autodiff import arithmetic, fold, tree
from jaxkern._autodiff.arithmetic import Lane
from jaxkern._autodiff.bits import BitSlot, Move, Mover, Way, slots
from jaxkern._autodiff.threads import Site, Threads, size_of
from jaxkern._autodiff.tree import Loop, Memory, Underivable
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register


class Floats(enum.IntFlag):
    NONE = 0
    HALF = 1
    SINGLE = 2  # A bfloat16 too, which is the upper slot of a float.
    DOUBLE = 4
    LOST = 8


_OF_TYPE = {"f16": Floats.HALF, "f64": Floats.DOUBLE} | dict.fromkeys(
    ("bf16", "f32", "tf32"), Floats.SINGLE
)
DTYPES = {  # the kind and the bytes of a number, or of a part of a complex one
    "float16": (Floats.HALF, 2),
    "bfloat16": (Floats.SINGLE, 2),
    "float32": (Floats.SINGLE, 4),
    "float64": (Floats.DOUBLE, 8),
    "complex64": (Floats.SINGLE, 4),
    "complex128": (Floats.DOUBLE, 8),
}


class State(NamedTuple):
    kinds: Floats = Floats.NONE
    origin: str = ""  # an input that it depends on
    culprit: Instruction | None = None  # that lost it

    def union(self, other: State) -> State:
        if not other.kinds & ~self.kinds:
            return self
        first = other if other.culprit and not self.culprit else self
        return State(self.kinds | other.kinds, first.origin or other.origin, first.culprit)

    def lost(self, culprit: Instruction) -> State:
        return State(Floats.LOST, self.origin, self.culprit or culprit) if self.kinds else self


_INACTIVE = State()


class Word(NamedTuple):
    """A slot that is loaded or stored, and its offset in the access."""

    slot: BitSlot | None  # None for a literal or the sink
    offset: int


def is_sum(access: Instruction) -> bool:
    """Whether it adds floats atomically."""
    return "add" in access.modifiers and "f" in access.modifiers[-1]


def words(access: Instruction, is_stored: bool) -> Iterator[Word]:
    size = opcodes.access(access)[0]
    value = access.operands[opcodes.has_result(access) + 1 if is_stored else 0]
    for lane, item in enumerate(ir.lanes(value)):
        for index in range(max(size // 2, 1)):
            slot = BitSlot(item, index) if isinstance(item, Register) else None
            yield Word(slot, lane * size + 2 * index)


class Activity:
    """For the memories `inputs`, or for the instructions `jk.seed` with the number `seed`."""

    def __init__(self, threads: Threads, inputs: Iterable[str], seed: int | None = None) -> None:
        self.threads, self.memories, self.seed = threads, threads.routine.memories, seed
        self.inputs = set(inputs)
        self.mover = Mover(threads.integers.definitions)
        self.states: dict[BitSlot, State] = {}
        self.contents: dict[str, dict[Site, State]] = collections.defaultdict(dict)
        self._registers: set[Register] = set()
        for name in self.inputs:
            memory = self.memories[name]
            if memory.dtype not in DTYPES:
                reason = f"`{memory.label}` is {memory.dtype}, for which there is no rule."
                raise Underivable(None, reason, "Pass it in a wider type")
            state = State(DTYPES[memory.dtype][0], memory.label)
            self.contents[name][_numbers(memory)] = state
        nodes, self._changed = list(tree.walk(threads.routine.body)), True
        while self._changed:
            self._changed = False
            for node in nodes:
                if isinstance(node, Instruction):
                    self._visit(node)
                elif isinstance(node, Loop):
                    self._visit_loop(node)

    def state(self, slot: BitSlot | None) -> State:
        return self.states.get(slot, _INACTIVE) if slot else _INACTIVE

    def bits(self, slot: BitSlot | None) -> int:
        """The width of the slot's derivative, or 0 if it has none."""
        kinds = self.state(slot).kinds & ~Floats.LOST
        return (64 if kinds & Floats.DOUBLE else 32) if kinds else 0

    def is_active(self, register: Register) -> bool:
        return register in self._registers

    def is_typed(self, name: str) -> bool:
        """Whether JAX sees the memory's derivative, so that its dtype says where its floats are."""
        memory = self.memories[name]
        return memory.dtype in DTYPES and (memory.is_kept or name in self.inputs)

    def has_derivative(self, name: str) -> bool:
        return any(state.kinds & ~Floats.LOST for state in self.contents.get(name, {}).values())

    def check(self, results: Iterable[str]) -> None:
        """Raises if the derivative of one of these memories, or of a `jk.slope`, is lost."""
        states = [state for name in results for state in self.contents.get(name, {}).values()]
        for each in tree.instructions(self.threads.routine.body):
            if (
                each.spelling.startswith("jk.slope")
                and tree.value_of(each.operands[2]) == self.seed
            ):
                states += map(self.state, slots(each.operands[1]))
        for state in states:
            if state.culprit:
                raise _why_lost(state.culprit, state.origin)

    def site(self, access: Instruction, word: Word) -> Site:
        """Where the word's slot may start."""
        site = self.threads.site(access).shifted(word.offset)
        if size_of(access) > 1:
            return site
        modulus = site.modulus if site.modulus % 2 == 0 else 2
        return Site(site.group, site.low & ~1, site.high & ~1, modulus, site.residue % modulus & ~1)

    def held(self, access: Instruction, word: Word) -> State:
        """What the memory may hold there."""
        found, site = _INACTIVE, self.site(access, word)
        for other, state in self.contents.get(tree.memory_of(access) or "", {}).items():
            if state.kinds & ~found.kinds and site.meets(other):
                found = found.union(state)
        return found

    def _set(self, slot: BitSlot | None, state: State) -> None:
        old = self.state(slot)
        if slot and (new := old.union(state)) is not old:
            self.states[slot], self._changed = new, True
            self._registers.add(slot.register)

    def _put(self, memory: str, site: Site, state: State) -> None:
        old = self.contents[memory].get(site, _INACTIVE)
        if (new := old.union(state)) is not old:
            self.contents[memory][site], self._changed = new, True

    def _visit_loop(self, loop: Loop) -> None:
        for each in loop.carried:
            for source in each[1:]:
                for slot in slots(source) if self.is_active(source) else ():
                    self._set(BitSlot(each.register, slot.position), self.state(slot))

    def _visit(self, instruction: Instruction) -> None:
        if instruction.opcode == "jk" and instruction.modifiers[0] == "seed":
            result, _, number = instruction.operands
            if tree.value_of(number) == self.seed:
                self._set(slots(result)[-1], State(_OF_TYPE[instruction.modifiers[1]]))
        memory = tree.memory_of(instruction)
        has_source = any(map(self.is_active, opcodes.reads(instruction)))
        if memory and (has_source or self.contents.get(memory)):
            self._access(instruction, memory)
        elif has_source and opcodes.has_result(instruction):
            self._computation(instruction)

    def _computation(self, instruction: Instruction) -> None:
        if (moves := self.mover.moves(instruction)) is not None:
            for move in moves:
                self._move(instruction, move)
        elif (lanes := arithmetic.lanes(instruction)) is not None:
            for lane in lanes:
                self._lane(instruction, lane)
        elif instruction.opcode not in ("match", "vote"):
            self._lose(instruction, self._of_operands(instruction.operands[1:]))

    def _of_operands(self, operands: Iterable[ir.Operand]) -> State:
        found = _INACTIVE
        for operand in operands:
            for leaf in ir.leaves(operand) if not isinstance(operand, ir.Element) else ():
                for slot in slots(leaf):
                    found = found.union(self.state(slot))
        return found

    def _lose(self, instruction: Instruction, state: State) -> None:
        for result in opcodes.writes(instruction):
            for slot in slots(result):
                self._set(slot, state.lost(instruction))

    def _move(self, instruction: Instruction, move: Move) -> None:
        state = self.state(move.source)
        self._set(move.to, state.lost(instruction) if move.way is Way.MANGLED else state)

    def _lane(self, instruction: Instruction, lane: Lane) -> None:
        for part in lane.sources:
            every = self._of_operands([part.operand]) if part.kind == "int" else _INACTIVE
            for slot in part.slots:
                every = every.union(self.state(slot))
            top = self.state(part.slots[-1]) if part.slots else _INACTIVE
            is_read = part.slots and top.kinds & _OF_TYPE[part.kind]
            if every.kinds & Floats.LOST or (every.kinds and not is_read):
                for slot in lane.result.slots or slots(lane.result.operand):
                    self._set(slot, every.lost(instruction))
            if is_read and lane.rule:
                self._set(lane.result.slots[-1], State(_OF_TYPE[lane.result.kind], top.origin))

    def _access(self, access: Instruction, memory: str) -> None:
        is_copy = access.opcode in ("ld", "st") or "exch" in access.modifiers
        if access.opcode not in ("ld", "st", "atom", "red"):
            self._unknown_access(access, memory)
            return
        for word in words(access, is_stored=False) if tree.loads(access) else ():
            state = self.held(access, word)
            is_whole = is_copy and self._is_number(access, word, state) is not None
            self._set(word.slot, state if is_whole else state.lost(access))
        for word in words(access, is_stored=True) if tree.stores(access) else ():
            state = self.state(word.slot)
            if not (is_copy or is_sum(access)):
                others = self._of_operands(access.operands[opcodes.has_result(access) :])
                state = self.held(access, word).union(others).lost(access)
            elif not self._is_number(access, word, state):
                state = state.lost(access)
            if state.kinds:
                self._put(memory, self.site(access, word), state)

    def _is_number(self, access: Instruction, word: Word, state: State) -> bool | None:
        """Whether the word can hold a float of that state. None if that depends on the address."""
        memory = self.memories[tree.memory_of(access) or ""]
        if opcodes.access(access)[0] == 1:
            return None
        if not self.is_typed(memory.name):
            return True
        (kind, size), site = DTYPES[memory.dtype], self.site(access, word)
        if site.modulus % size:
            return None
        return site.residue % size == size - 2 and bool(state.kinds & kind)

    def _unknown_access(self, access: Instruction, memory: str) -> None:
        state = self._of_operands(access.operands[opcodes.has_result(access) :])
        for held in self.contents.get(memory, {}).values():
            state = state.union(held)
        self._lose(access, state)
        if tree.stores(access):
            self._put(memory, Site(0, 0, self.memories[memory].size, 2, 0), state.lost(access))


def _numbers(memory: Memory) -> Site:
    size = DTYPES[memory.dtype][1]
    return Site(0, 0, memory.size, size, size - 2)


def _why_lost(culprit: Instruction, origin: str) -> Underivable:
    value = f"a value that depends on `{origin}`" if origin else "a value with a derivative"
    opcode, advice = culprit.opcode, "Write it with floats"
    if opcode in ("mma", "wmma", "ldmatrix", "stmatrix", "movmatrix"):
        reason, advice = f"This gives {value} to the tensor cores, which have no rule.", ""
    elif opcode in ("atom", "red") and is_sum(culprit):
        reason = f"This uses what an atomic sum returns, {value} and on the threads' order."
        advice = "Read the sum after a barrier, or in another launch"
    elif opcode in ("atom", "red"):
        reason = f"This applies an atomic other than a sum of floats to {value}."
        advice = "Reduce it with shuffles or shared memory"
    elif opcode in ("ld", "st"):
        reason = f"This takes apart {value}, or stores it as a float of another type."
        advice = "Access it as the type of its array"
    elif fold.integer_operation(culprit)[0] or culprit.modifiers[-1][0] in "su":
        reason = f"This does integer arithmetic on the bits of {value}."
    elif arithmetic.lanes(culprit) is not None:
        reason = f"This reads the bits of {value} as a float of another type."
    else:
        reason, advice = f"This applies `{culprit.spelling}`, which has no rule, to {value}.", ""
    return Underivable(culprit.location, reason, advice)
