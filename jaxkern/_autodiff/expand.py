"""The last changes to a tree: what is no PTX is expanded, and memory traffic is trimmed.

They come after every derivative, since none could see through them. A product that skips zeros,
for one, has the derivative of a plain product.
"""

from __future__ import annotations

import collections
import dataclasses
import math

from jaxkern._autodiff import library, meetings, sums, tree
from jaxkern._autodiff.activity import is_sum
from jaxkern._autodiff.arithmetic import piece
from jaxkern._autodiff.code import Copier, float_of, number
from jaxkern._autodiff.neighbours import merge_neighbours
from jaxkern._autodiff.rounds import sum_in_rounds
from jaxkern._autodiff.simplify import pruned
from jaxkern._autodiff.tree import Node, Routine, constant
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register

_NARROW = {"float16": "f16", "bfloat16": "bf16"}
_TURNS = ("jk.sin.f32", "jk.cos.f32")
_MOST_EARLY = 16  # words that are loaded before they are needed


def expand(routine: Routine, capability: int) -> Routine:
    routine = sum_in_rounds(merge_neighbours(routine))
    opcodes_of = collections.defaultdict(set)
    for each in tree.instructions(routine.body):
        opcodes_of[tree.memory_of(each)].add(each.opcode)
    # Where nothing is summed, a derivative of 16 bits need not be widened around the launch.
    narrow = {
        name: dataclasses.replace(memory, dtype=memory.narrow, size=memory.size // 2)
        for name, memory in routine.memories.items()
        if memory.narrow and opcodes_of[name] in ({"ld"}, {"st"})
    }
    expander = _Expander(
        routine, {name: _NARROW[m.dtype] for name, m in narrow.items()}, capability
    )
    expander.nodes(routine.body)
    memories = routine.memories | narrow
    routine = pruned(dataclasses.replace(routine, body=expander.code.body, memories=memories))
    accesses = [each for each in tree.instructions(routine.body) if tree.stores(each)]
    return dataclasses.replace(
        routine, body=_loads_first(routine.body, {*map(tree.memory_of, accesses)})
    )


class _Expander(Copier):
    def __init__(self, routine: Routine, narrow: dict[str, str], capability: int) -> None:
        super().__init__()
        self.routine, self.narrow, self.capability = routine, narrow, capability
        self.products: dict[ir.Operand, Instruction] = {}
        # For a product that skips zeros: the plain product, and whether that counts.
        self.plain: dict[ir.Operand, tuple[Register, Register]] = {}
        sines, cosines = (
            {x.operands[1] for x in tree.instructions(routine.body) if x.spelling == spelling}
            for spelling in _TURNS
        )
        self.angles = sines & cosines  # Their sine and cosine share the reduction of the argument.

    def instruction(self, old: Instruction) -> None:
        code, block, memory = self.code, self.routine.block, tree.memory_of(old)
        name = old.modifiers[0] if old.opcode == "jk" else None
        if name == "times":
            self.products[old.operands[0]] = old
            self._multiply(old, *self._factors(old))
        elif self._is_scaling(old):
            plain, counts = self.plain[old.operands[1]]
            self._multiply(old, plain, self.operand(old.operands[2]), counts)
        elif old.spelling in ("add.f32", "add.f64") and self.products.keys() & old.operands[1:]:
            other, product = sorted(old.operands[1:], key=self.products.__contains__)
            (a, b, counts), addend = self._factors(self.products[product]), self.operand(other)
            fused = code.op(a.bits, f"fma.rn.f{a.bits}", a, b, addend)
            self.bind(old, [code.select(counts, fused, addend)])
        elif old.spelling in _TURNS and old.operands[1] in self.angles:
            both = code.op(64, f"jk.{library.SINE_AND_COSINE}.f32", self.operand(old.operands[1]))
            self.bind(old, [piece(code, both, 32, _TURNS.index(old.spelling))])
        elif name == "flat":
            self.bind(old, [self.operand(old.operands[1])])
        elif name == "gather":
            mask = code.op(32, "mov.b32", self.operand(old.operands[1]))
            self.bind(old, [meetings.gather(code, block, mask)])
        elif name == "finish":
            (meetings.finish if old.operands[0] else meetings.start)(code, block)
        elif memory in self.narrow:
            self._narrow_access(old, self.narrow[memory])
        elif memory and is_sum(old) and (old.opcode == "red" or "bf16" in old.modifiers[-1]):
            is_global = self.routine.memories[memory].space == "global"
            self.bind(old, sums.expand(code, self.renamed(old), is_global, self.capability))
        else:
            super().instruction(old)

    def _factors(self, times: Instruction) -> tuple[Register, Register, Register]:
        """With whether their product counts, since zero times anything is zero.

        A chain of products passes that on, and so chooses only once, at its end.
        """
        code, kind = self.code, times.modifiers[-1]
        a, b = map(self.operand, times.operands[1:])
        zero = number(0, a.bits)
        if times.operands[1] in self.plain:
            a, counts = self.plain[times.operands[1]]
            counts = code.op(1, f"setp.neu.and.{kind}", a, zero, counts)
        else:
            counts = code.op(1, f"setp.neu.{kind}", a, zero)
        if "either" in times.modifiers:
            counts = code.op(1, f"setp.neu.and.{kind}", b, zero, counts)
        return a, b, counts

    def _is_scaling(self, old: Instruction) -> bool:
        """Whether it multiplies such a product by a constant that leaves a zero as it is."""
        if old.spelling not in ("mul.f32", "mul.f64") or old.operands[1] not in self.plain:
            return False
        factor = float_of(old.operands[2]) if isinstance(old.operands[2], Register) else None
        return factor is not None and math.isfinite(factor)

    def _multiply(self, old: Instruction, a: Register, b: Register, counts: Register) -> None:
        """ptxas makes the choice a predicate on the product."""
        product = self.code.op(a.bits, f"mul.f{a.bits}", a, b)
        self.plain[old.operands[0]] = product, counts
        self.bind(old, [self.code.select(counts, product, number(0, a.bits))])

    def _narrow_access(self, old: Instruction, kind: str) -> None:
        code, place, count = self.code, tree.element(old), opcodes.access(old)[1]
        assert place is not None
        base, offset = place.at.base, place.at.offset // 2
        if isinstance(base, Register):
            whole = code.op(base.bits, f"add.s{base.bits}", self.get(base), place.at.offset)
            base, offset = code.op(base.bits, f"shr.u{base.bits}", whole, 1), 0
        place, bits = place._replace(at=ir.Address(base, offset)), 16 * count
        if old.opcode == "st":
            values = map(self.operand, ir.lanes(old.operands[1]))
            halves = tuple(code.op(16, f"cvt.rn.{kind}.f32", value) for value in values)
            packed = code.op(bits, f"mov.b{bits}", ir.Vector(halves)) if count > 1 else halves[0]
            code.emit(f"st.b{bits}", place, packed)
            return
        packed = code.op(bits, f"ld.b{bits}", place)
        halves = tuple(piece(code, packed, 16, index) for index in range(count))
        if kind == "f16":
            self.bind(old, [code.op(32, "cvt.f32.f16", half) for half in halves])
        else:
            self.bind(
                old, [code.op(32, "mov.b32", ir.Vector((constant(0, 16), x))) for x in halves]
            )


def _loads_first(nodes: list[Node], stored: set[str | None]) -> list[Node]:
    """Moves loads to the start of their run of instructions, with what computes their addresses.

    A cotangent is wanted only after the forward sweep. ptxas moves no load over the branches in a
    division or a sine, so a thread would wait for memory twice.
    """
    found: list[Node] = []
    run: list[Instruction] = []
    for node in nodes:
        if isinstance(node, Instruction):
            run.append(node)
        else:
            found += [
                *_hoisted(run, stored),
                dataclasses.replace(node, body=_loads_first(node.body, stored)),
            ]
            run = []
    return found + _hoisted(run, stored)


def _hoisted(run: list[Instruction], stored: set[str | None]) -> list[Node]:
    needs: dict[Register, set[int] | None] = {}  # the instructions behind it, if they may move
    early: set[int] = set()
    words = 0
    for index, each in enumerate(run):
        is_load = each.opcode == "ld" and tree.memory_of(each) not in stored
        is_cheap = tree.is_pure(each) and "f" not in each.modifiers[-1] and each.opcode != "jk"
        sources = [needs.get(source, set()) for source in opcodes.reads(each)]
        own = None
        if (is_load or is_cheap) and None not in sources:
            own = {index}.union(*sources)  # type: ignore[arg-type]
            own = own if len(own) <= 32 else None
        needs |= dict.fromkeys(opcodes.writes(each), own)
        if is_load and own and (words := words + len(opcodes.writes(each))) <= _MOST_EARLY:
            early |= own
    return [run[i] for i in sorted(range(len(run)), key=lambda i: i not in early)]
