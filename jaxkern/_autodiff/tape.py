"""A thread's stack of words in device memory. Threads are interleaved, so accesses coalesce."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxkern._autodiff import tree
from jaxkern._autodiff.arithmetic import piece
from jaxkern._autodiff.code import Code
from jaxkern._autodiff.linear import Trips
from jaxkern._autodiff.shadows import OVERFLOW
from jaxkern._autodiff.tree import Loop, Memory, Node, Routine, Start, constant
from jaxkern._ptx import ir
from jaxkern._ptx.ir import Instruction, Register

# Where data decides a loop's length, a launch gets this much, within these bounds for a thread.
_DEFAULT_BYTES, _LEAST_BYTES, _MOST_BYTES = 64 << 20, 512, 16 << 10
_WORST_CASE_BYTES = 4 << 30  # The most that a launch gets for a bound which data may stay below.
_MOST_WORDS = 2**31 - 2**20


class Capacity(NamedTuple):
    words: int  # of a thread
    is_sure: bool  # whether the launch's integers prove that enough


def size_of(values: Iterable[Register]) -> int:
    return sum(max(value.bits // 32, 1) for value in values)


def capacity(
    routine: Routine, trips: Mapping[Loop, Trips], pushed: Callable[[Node], int], asked: int | None
) -> Capacity:
    """For a thread that pushes so many words at each instruction, and in each loop's iteration."""

    def need(nodes: list[Node], counts: Callable[[Trips], bool]) -> int:
        words = 0
        for node in nodes:
            own = pushed(node) + (0 if isinstance(node, Instruction) else need(node.body, counts))
            words += (
                own * trips[node].most if isinstance(node, Loop) and counts(trips[node]) else own
            )
        return words

    most = need(routine.body, lambda _: True)
    if asked is None:
        bounded = 4 * need(routine.body, lambda each: each.is_decided)
        needed = 4 * need(routine.body, lambda each: each.is_needed)
        default = min(max(_DEFAULT_BYTES // routine.threads, _LEAST_BYTES), _MOST_BYTES)
        asked = max(needed, min(bounded, _WORST_CASE_BYTES // routine.threads)) + default
    words = min(most, -(-asked // 4), _MOST_WORDS)
    return Capacity(words, words == most)


class Tape:
    def __init__(self, name: str, routine: Routine, size: Capacity, code: Code) -> None:
        self.name, self.routine, self.size, self.code = name, routine, size, code
        self.top = tree.at(f"top of {name}")
        self.is_used = False
        code.emit("st.b32", self.top, constant(0, 32))
        block = code.flat_index("ctaid", routine.grid, 64)
        thread = code.flat_index("tid", routine.block, 64)
        count = routine.block[0] * routine.block[1] * routine.block[2]
        self.column = code.op(64, "shl.b64", code.op(64, "mad.lo.s64", block, count, thread), 2)

    def memories(self, **settings: object) -> dict[str, Memory]:
        size = 4 * max(self.size.words, 1) * self.routine.threads
        found = [
            Memory(self.name, "global", size, dtype="uint32", label="tape", **settings),  # type: ignore[arg-type]
            Memory(self.top.array.name, "reg", 4),
        ]
        if not self.size.is_sure and OVERFLOW not in self.routine.memories:
            found.append(
                Memory(OVERFLOW, "global", 4, Start.ZERO, "uint32", OVERFLOW, is_kept=True)
            )
        return {memory.name: memory for memory in found}

    def _move(self, by: int) -> tuple[Register, Register]:
        """The top, before and after. Once past the end it stays there."""
        before = self.code.op(32, "ld.b32", self.top)
        after = self.code.op(32, "add.s32", before, by)
        kept = self.code.op(32, "min.s32", after, self.size.words + 1) if by > 0 else after
        self.code.emit("st.b32", self.top, kept)
        return before, after

    def _places(self, top: Register, groups: Sequence[int]) -> list[ir.Element]:
        """Each word has a group of its own, so a later derivative can tell floats from the rest."""
        row, wide = 4 * self.routine.threads, self.code.op(64, "cvt.u64.u32", top)
        offset = self.code.op(64, "mad.lo.s64", wide, row, self.column)
        return [tree.at(self.name, offset, i * row, group) for i, group in enumerate(groups)]

    def push(self, values: Sequence[Register], group: int = 0) -> None:
        """Past the end it overwrites the last words, with no branch. `check` then says so."""
        words = [word for value in values for word in _words(self.code, value)]
        before, last = self._move(len(words))[0], self.size.words - len(words)
        if last >= 0:
            top = self.code.op(32, "min.s32", before, last)
            places = self._places(top, range(group, group + len(words)))
            for place, word in zip(places, words, strict=True):
                self.code.emit("st.b32", place, word)
        self.is_used = True

    def pop(self, like: Sequence[Register], group: int) -> list[Register]:
        count = size_of(like)
        return self._read(self._move(-count)[1], like, range(group, group + count))

    def take(self, like: Sequence[Register]) -> list[Register]:
        """The next values, in the order in which they were pushed."""
        return self._read(self._move(size_of(like))[0], like, range(size_of(like)))

    def _read(self, top: Register, like: Sequence[Register], groups: range) -> list[Register]:
        words = iter([self.code.op(32, "ld.b32", place) for place in self._places(top, groups)])
        return [_value(self.code, [next(words) for _ in range(size_of([x]))], x.bits) for x in like]

    def check(self) -> Register:
        """Reports an overflow, and gives whether all that was pushed is there."""
        code = self.code
        if not self.is_used:
            return tree.TRUE
        fits = code.op(1, "setp.le.s32", code.op(32, "ld.b32", self.top), self.size.words)
        with code.when(code.negation(fits)):
            if self.size.is_sure:  # A fault in that proof must not pass as a result.
                code.emit("trap")
            else:
                before = code.op(32, "atom.or.b32", tree.at(OVERFLOW), 1)
                with code.when(code.op(1, "setp.eq.u32", before, 0)):
                    code.emit("jk.report", 4 * self.size.words)
        return tree.TRUE if self.size.is_sure else fits


def _words(code: Code, value: Register) -> list[Register]:
    if value.bits == 1:
        return [code.op(32, "selp.b32", 1, 0, value)]
    if value.bits < 32:
        return [code.op(32, f"cvt.u32.u{value.bits}", value)]
    return [piece(code, value, 32, index) for index in range(value.bits // 32)]


def _value(code: Code, words: list[Register], bits: int) -> Register:
    if bits == 1:
        return code.op(1, "setp.ne.u32", words[0], 0)
    if bits < 32:
        return code.op(bits, f"cvt.u{bits}.u32", words[0])
    if bits == 32:
        return words[0]
    halves = (_value(code, part, bits // 2) for part in (words[: bits // 64], words[bits // 64 :]))
    return code.op(bits, f"mov.b{bits}", ir.Vector(tuple(halves)))
