"""Builds trees. A pure instruction is folded, shared with an equal one, or moved out of loops."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import struct
from collections.abc import Hashable, Iterable, Iterator, MutableMapping
from typing import Any

from jaxkern._autodiff import fold, tree
from jaxkern._autodiff.tree import FALSE, TRUE, Carried, If, Loop, Node, constant, value_of
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import literal, register
from jaxkern._ptx.ir import Instruction, Operand, Register


def number(value: float, bits: int = 32) -> Register:
    """A float constant."""
    return constant(literal(value, bits).bits, bits)


def float_of(operand: Register) -> float | None:
    bits = value_of(operand)
    if bits is None:
        return None
    data = bits.to_bytes(operand.bits // 8, "little")
    return struct.unpack("<f" if operand.bits == 32 else "<d", data)[0]


@dataclasses.dataclass(eq=False)
class _Scope:
    nodes: list[Node]
    parent: _Scope | None = None
    loops: tuple[Loop, ...] = ()  # around it
    condition: Register | None = None  # None for a loop
    known: dict[Any, list[Register]] = dataclasses.field(default_factory=dict)
    # What earlier branches in it have computed, which holds in a later one on the same condition.
    branches: dict[Register, _Scope] = dataclasses.field(default_factory=dict)


class Code:
    def __init__(self) -> None:
        self.body: list[Node] = []
        self.location: ir.Location | None = None
        self.definitions: dict[Register, Instruction] = {}
        self._scope = _Scope(self.body)
        self._loops: dict[Register, tuple[Loop, ...]] = {}

    def op(self, bits: int, spelling: str, *sources: Operand) -> Register:
        """The result of an instruction."""
        return self.emit(spelling, constant(0, bits), *sources)[0]

    def emit(self, spelling: str, *operands: Operand) -> list[Register]:
        opcode, *modifiers = spelling.split(".")
        return self.add(Instruction(opcode, tuple(modifiers), operands, None, self.location))

    def add(self, instruction: Instruction) -> list[Register]:
        """Gives the registers that hold its results. Those in the instruction only show widths."""
        results = opcodes.writes(instruction)
        if not (results and tree.is_pure(instruction)):
            return self._append(self._scope, instruction)
        if folded := self._folded(instruction, results):
            return folded
        shape = ir.substituted(instruction.operands[0], lambda leaf: ir.Name(leaf[1]))  # type: ignore[arg-type]
        key = (instruction.opcode, instruction.modifiers, shape, instruction.operands[1:])
        scope: _Scope | None = self._scope
        while scope is not None:
            if key in scope.known:
                return scope.known[key]
            scope = scope.parent
        scope = self._outermost(instruction)
        scope.known[key] = self._append(scope, instruction)
        return scope.known[key]

    def _outermost(self, instruction: Instruction) -> _Scope:
        """A loop's body runs at least once, so what is the same in each iteration may go first."""
        scope = self._scope
        while scope.parent is not None and scope.condition is None:
            if any(scope.loops[-1] in self._loops.get(x, ()) for x in opcodes.reads(instruction)):
                break
            scope = scope.parent
        return scope

    def _append(self, scope: _Scope, instruction: Instruction) -> list[Register]:
        results: list[Register] = []

        def renamed(leaf: Register | ir.Name) -> Operand:
            if isinstance(leaf, Register):
                results.append(leaf := register(leaf.bits))
            return leaf

        if opcodes.has_result(instruction):
            first, *sources = instruction.operands
            instruction = instruction._replace(operands=(ir.substituted(first, renamed), *sources))
        scope.nodes.append(instruction)
        for result in results:
            self.definitions[result], self._loops[result] = instruction, scope.loops
        return results

    @contextlib.contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """What is built inside runs only where the condition holds."""
        outer = self._scope
        if self._holds(condition):
            yield
            return
        last = outer.nodes[-1] if outer.nodes else None
        node = last if isinstance(last, If) and last.condition == condition else If(condition, [])
        scope = outer.branches.setdefault(condition, _Scope([], outer, outer.loops, condition))
        scope.nodes, self._scope = node.body, scope
        yield
        self._scope = outer
        if node is not last and node.body and condition != FALSE:
            outer.nodes.append(node)

    def _holds(self, condition: Register) -> bool:
        scope: _Scope | None = self._scope
        while scope is not None and scope.condition != condition:
            scope = scope.parent
        return scope is not None or condition == TRUE

    @contextlib.contextmanager
    def loop(self, key: Hashable = None) -> Iterator[Loop]:
        """Build the body inside, give each carried register its `next`, and set `again`."""
        outer, node = self._scope, Loop([], [], FALSE, self.location, key)
        self._scope = _Scope(node.body, outer, (*outer.loops, node))
        yield node
        self._scope = outer
        outer.nodes.append(node)

    def carry(self, loop: Loop, first: Register) -> Register:
        carried = register(first.bits)
        loop.carried.append(Carried(carried, first, carried))
        self._loops[carried] = self._scope.loops
        return carried

    def advance(self, loop: Loop, values: dict[Register, Register]) -> None:
        """Gives carried registers their next values."""
        loop.carried = [c._replace(next=values.get(c.register, c.next)) for c in loop.carried]

    @contextlib.contextmanager
    def counting(self, first: Register, step: int, end: Register | int) -> Iterator[Register]:
        """A loop in which an index goes up from `first`, which must be below `end`."""
        with self.loop() as loop:
            index = self.carry(loop, first)
            yield index
            following = self.op(32, "add.s32", index, step)
            self.advance(loop, {index: following})
            loop.again = self.op(1, "setp.lt.s32", following, end)

    def select(self, condition: Register, chosen: Register, other: Register) -> Register:
        if chosen.bits == 1:
            taken = self.both(condition, chosen)
            return self.either(taken, self.both(self.negation(condition), other))
        return self.op(chosen.bits, f"selp.b{chosen.bits}", chosen, other, condition)

    def both(self, a: Register, b: Register) -> Register:
        return self.op(1, "and.pred", a, b)

    def either(self, a: Register, b: Register) -> Register:
        return self.op(1, "or.pred", a, b)

    def negation(self, a: Register) -> Register:
        return self.op(1, "not.pred", a)

    def special(self, name: str) -> Register:
        return self.op(32, "mov.u32", ir.Name(f"%{name}"))

    def flat_index(self, name: str, sizes: tuple[int, int, int], bits: int = 32) -> Register:
        """The place of the thread in its block for "tid", or of the block for "ctaid"."""
        index = constant(0, bits)
        for axis, size in zip("zyx", sizes[::-1], strict=True):
            if size > 1:
                own = self.op(bits, f"cvt.u{bits}.u32", self.special(f"{name}.{axis}"))
                index = self.op(bits, f"mad.lo.s{bits}", index, size, own)
        return index

    def split(self, value: Register) -> tuple[Register | None, int]:
        """An integer as a register plus a constant."""
        if (known := value_of(value)) is not None:
            return None, tree.signed(known, value.bits)
        source = self.definitions.get(value)
        if source and fold.integer_operation(source)[0] == "add":
            _, base, more = source.operands
            if isinstance(more, int) and isinstance(base, Register):
                return base, more
        return value, 0

    def _folded(self, instruction: Instruction, results: list[Register]) -> list[Register] | None:
        """Registers that already hold the results, or simpler instructions that give them."""
        first, *sources = instruction.operands
        if instruction.opcode == "mov":
            return self._moved(first, sources[0], results)
        if not isinstance(first, Register):
            return None
        bits, values = first.bits, [value_of(source) for source in sources]
        if instruction.opcode == "selp":
            choice = sources[0 if values[2] or sources[0] == sources[1] else 1]
            is_known = values[2] is not None or sources[0] == sources[1]
            return [_register(choice, bits)] if is_known else None
        if instruction.opcode == "jk" and instruction.modifiers[0] == "times":
            found = self._times(instruction, *sources)  # type: ignore[arg-type]
            return [found] if found else None
        name, kind = fold.integer_operation(instruction)
        if not name or not all(isinstance(source, int | Register) for source in sources):
            return None
        if None not in values:
            result = fold.evaluate(instruction, values)  # type: ignore[arg-type]
            return None if result is None else [constant(result, bits)]
        found = self._simpler(name, kind, bits, sources, values)
        return [found] if found else None

    def _moved(
        self, to: Operand, source: Operand, results: list[Register]
    ) -> list[Register] | None:
        if isinstance(to, Register) and isinstance(source, int | Register):
            return [_register(source, to.bits)]
        if isinstance(to, ir.Vector) and isinstance(source, Register):
            whole, known = self.definitions.get(source), value_of(source)
            parts = ir.lanes(whole.operands[1]) if whole and whole.opcode == "mov" else ()
            bits = source.bits // len(to.items)
            if known is not None:
                parts = tuple(known >> bits * i for i in range(len(to.items)))
            if len(parts) == len(to.items):
                pairs = zip(parts, to.items, strict=True)
                return [_register(part, bits) for part, item in pairs if item != ir.SINK]
        return None

    def _times(self, instruction: Instruction, a: Register, b: Register) -> Register | None:
        """A product by a finite constant needs no care for zeros."""
        for factor, other in ((float_of(b), a), (float_of(a), b)):
            if factor == 0:
                return constant(0, a.bits)
            if factor == 1:
                return other
        if (factor := float_of(b)) is not None and math.isfinite(factor):
            return self.op(a.bits, f"mul.{instruction.modifiers[-1]}", a, b)
        return None

    def _simpler(
        self, name: str, kind: str, bits: int, sources: list[Any], values: list[int | None]
    ) -> Register | None:
        """For an integer instruction with a source that is not constant."""
        a, b = sources[0], sources[-1]
        known = None if values[-1] is None else values[-1] % 2**bits
        if name in ("and", "or", "xor", "mul.lo") and values[0] is not None:
            return self.op(bits, f"{name}.{kind}", b, a)
        if name in ("and", "or") and (a == b or known in (0, 2**bits - 1)):
            return a if a == b or (known == 0) == (name == "or") else _register(b, bits)
        if name == "not" and (inner := self.definitions.get(a)) and inner.opcode == "not":
            return _register(inner.operands[1], bits)
        if name == "cvt":
            return a if a.bits == bits == fold.width(kind) and bits >= 32 else None
        if name in ("shl", "mul.lo") and known and (wide := self._widening(name, a, known)):
            return wide
        if name in ("xor", "shl", "shr"):
            return a if known == 0 else None
        if name in ("mul.lo", "div") and known in (0, 1):
            return a if known == 1 else constant(0, bits)
        if name == "mad.lo" and (0 in values or 1 in values[:2] or None not in values[:2]):
            return self.op(bits, f"add.{kind}", self.op(bits, f"mul.lo.{kind}", *sources[:2]), b)
        if name in ("add", "sub"):
            return self._sum(name, _register(a, bits), _register(b, bits), isinstance(b, int))
        return None

    def _widening(self, name: str, value: Register, by: int) -> Register | None:
        """An index that is widened and then scaled takes one instruction in place of four."""
        source, factor = self.definitions.get(value), 1 << min(by, 64) if name == "shl" else by
        if source and source.spelling in ("cvt.s64.s32", "cvt.u64.u32") and 1 < factor < 2**31:
            index = source.operands[1]
            if isinstance(index, Register) and index.bits == 32:
                return self.op(64, f"mul.wide.{source.modifiers[1]}", index, factor)
        return None

    def _sum(self, name: str, a: Register, b: Register, is_literal: bool) -> Register | None:
        """Constants move to the outside of a sum, where an address can take them."""
        bits = a.bits
        (left, more), (right, other) = self.split(a), self.split(b)
        is_final = is_literal and name == "add" and other and not more
        if is_final or (left, right) == (a, b) or (left is None and name == "sub"):
            return None
        total = left or right
        if left and right:
            total = self.op(bits, f"{name}.s{bits}", left, right)
        more = tree.signed(more + other if name == "add" else more - other, bits)
        assert total is not None
        return self.op(bits, f"add.s{bits}", total, more) if more else total


def _register(operand: Operand, bits: int) -> Register:
    if isinstance(operand, Register):
        return operand
    assert isinstance(operand, int)
    return constant(operand, bits)


class Copier:
    """Builds a tree again. A pass overrides the method of each kind of node that it changes."""

    def __init__(self, code: Code | None = None) -> None:
        self.code = code or Code()
        self.values: MutableMapping[Register, Register] = {}  # the new register for each old one

    def get(self, old: Register) -> Register:
        return old if old.name[0] == "#" else self.values.get(old) or constant(0, old.bits)

    def operand(self, old: Operand) -> Any:
        return ir.substituted(old, lambda x: self.get(x) if isinstance(x, Register) else x)

    def renamed(self, old: Instruction) -> Instruction:
        """The instruction on the new registers."""
        first = opcodes.has_result(old)
        operands = (*old.operands[:first], *map(self.operand, old.operands[first:]))
        return Instruction(old.opcode, old.modifiers, operands, None, old.location)

    def bind(self, old: Instruction, results: Iterable[Register]) -> None:
        self.values.update(zip(opcodes.writes(old), results, strict=True))

    def nodes(self, nodes: list[Node]) -> None:
        for node in nodes:
            if isinstance(node, If):
                self.branch(node)
                continue
            self.code.location = node.location
            if isinstance(node, Loop):
                self.loop(node)
            else:
                self.instruction(node)

    def instruction(self, old: Instruction) -> None:
        self.bind(old, self.code.add(self.renamed(old)))

    def branch(self, old: If) -> None:
        if (condition := self.get(old.condition)) != FALSE:
            with self.code.when(condition):
                self.nodes(old.body)

    def loop(self, old: Loop) -> None:
        with self.code.loop(self.key(old)) as new:
            changing = [each for each in old.carried if each.next not in each[:2]]
            for each in old.carried:
                first = self.get(each.first)
                changes = each in changing
                self.values[each.register] = self.code.carry(new, first) if changes else first
            self.iteration(old, new)
            self.code.advance(new, {self.get(c.register): self.get(c.next) for c in changing})
            new.again = self.get(old.again)

    def key(self, old: Loop) -> Hashable:
        return old.key

    def iteration(self, old: Loop, new: Loop) -> None:
        self.nodes(old.body)
