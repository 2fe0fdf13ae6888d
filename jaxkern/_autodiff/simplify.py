"""Simplifies a tree with what the launch's sizes decide, and drops what has no effect."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from jaxkern._autodiff import fold, sums, tree
from jaxkern._autodiff.code import Copier
from jaxkern._autodiff.linear import Integers
from jaxkern._autodiff.promote import promote
from jaxkern._autodiff.tree import Carried, If, Loop, Node, Routine, constant, value_of
from jaxkern._ptx import opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect

_MOST_UNROLLED = 16  # iterations
_LARGEST_UNROLLED = 512  # instructions, once unrolled
_REMOVABLE = Effect.LOADS | Effect.WARP


def simplify(routine: Routine) -> Routine:
    """Each round may decide more, once the last has unrolled a loop or dropped a branch."""
    for _ in range(6):
        routine = pruned(promote(routine))
        simplifier = _Simplifier(Integers(routine))
        simplifier.nodes(routine.body)
        routine = dataclasses.replace(routine, body=simplifier.code.body)
        if not simplifier.has_changed:
            break
    return pruned(routine)


class _Simplifier(Copier):
    def __init__(self, integers: Integers) -> None:
        super().__init__()
        self.integers, self.has_changed = integers, False

    def instruction(self, old: Instruction) -> None:
        answer = self.integers.decide(old) if old.opcode == "setp" else None
        if answer is None:
            super().instruction(old)
        else:
            self.bind(old, [constant(answer, 1)])
            self.has_changed = True

    def loop(self, old: Loop) -> None:
        if found := sums.as_atomic(old, self.integers.definitions):
            self.instruction(found[0])
            self.values[old.carried[0].register] = self.get(found[1])
            self.has_changed = True
            return
        trips = 1 if self.integers.trips[old].most == 1 else self._few_trips(old)
        if trips is None:
            self.has_changed |= any(each.next in each[:2] for each in old.carried)
            super().loop(old)
            return
        self.has_changed = True
        values = [self.get(each.first) for each in old.carried]
        for _ in range(trips):
            self.values.update(zip(tree.written(old), values, strict=True))
            self.nodes(old.body)
            values = [self.get(each.next) for each in old.carried]

    def _few_trips(self, loop: Loop) -> int | None:
        """Of a short loop over constants, such as the steps of a reduction. Those need no tape."""
        body, inside = list(tree.walk(loop.body)), tree.defined_in(loop)
        if any(isinstance(node, Loop) for node in body):
            return None
        steps = [x for x in body if isinstance(x, Instruction) and fold.integer_operation(x)[0]]
        values = {each.register: value_of(self.get(each.first)) for each in loop.carried}

        def known(operand: object) -> int | None:
            if isinstance(operand, Register):
                return values.get(operand) if operand in inside else value_of(self.get(operand))
            return operand if isinstance(operand, int) else None

        for trips in range(1, min(_MOST_UNROLLED, _LARGEST_UNROLLED // max(len(body), 1)) + 1):
            for step in steps:
                result, *sources = step.operands or (None,)
                if isinstance(result, Register) and tree.is_pure(step):
                    numbers = list(map(known, sources))
                    value = None if None in numbers else fold.evaluate(step, numbers)  # type: ignore[arg-type]
                    values[result] = None if value is None else value % 2**result.bits
            if (again := known(loop.again)) != 1:
                return trips if again == 0 else None
            values = {each.register: known(each.next) for each in loop.carried}
        return None


def pruned(routine: Routine) -> Routine:
    """Without what no result depends on. Every loop is taken to end."""
    live = _Liveness(routine)

    def kept(nodes: list[Node]) -> Iterator[Node]:
        for node in nodes:
            if id(node) not in live.nodes:
                continue
            if isinstance(node, If):
                yield If(node.condition, list(kept(node.body)))
            elif isinstance(node, Loop):
                carried = [each for each in node.carried if each.register in live.registers]
                yield dataclasses.replace(node, carried=carried, body=list(kept(node.body)))
            elif node.opcode == "atom" and live.registers.isdisjoint(opcodes.writes(node)):
                yield _without_result(node)
            else:
                yield node

    return dataclasses.replace(routine, body=list(kept(routine.body)))


def _without_result(atomic: Instruction) -> Instruction:
    if {"cas", "exch", "acquire", "acq_rel"}.isdisjoint(atomic.modifiers):
        return atomic._replace(opcode="red", operands=atomic.operands[1:])
    return atomic


class _Liveness:
    def __init__(self, routine: Routine) -> None:
        self.nodes: set[int] = set()
        self.registers: set[Register] = set()
        self._parents: dict[int, Node] = {}
        self._sources: dict[Register, tuple[Node, Carried | None]] = {}
        self._stores: dict[str, list[Node]] = collections.defaultdict(list)
        self._pending: list[Node] = []
        for node in tree.walk(routine.body):
            self._note(node, routine)
        while self._pending:
            self._keep(self._pending.pop())

    def _note(self, node: Node, routine: Routine) -> None:
        if not isinstance(node, Instruction):
            self._parents.update({id(child): node for child in node.body})
            for each in node.carried if isinstance(node, Loop) else ():
                self._sources[each.register] = node, each
            return
        self._sources.update(dict.fromkeys(opcodes.writes(node), (node, None)))
        memory = tree.memory_of(node)
        if memory and tree.stores(node) and not routine.memories[memory].is_kept:
            self._stores[memory].append(node)
        elif opcodes.effect(node) & ~_REMOVABLE:
            self._pending.append(node)

    def _keep(self, node: Node) -> None:
        if id(node) in self.nodes:
            return
        self.nodes.add(id(node))
        if id(node) in self._parents:
            self._pending.append(self._parents[id(node)])
        wanted = [node.again] if isinstance(node, Loop) else tree.read(node)
        while wanted:
            register = wanted.pop()
            if register in self.registers or register not in self._sources:
                continue
            self.registers.add(register)
            source, carried = self._sources[register]
            self._pending.append(source)
            if carried:
                wanted += carried[1:]
            elif isinstance(source, Instruction) and (memory := tree.memory_of(source)):
                self._pending += self._stores.pop(memory, ())
