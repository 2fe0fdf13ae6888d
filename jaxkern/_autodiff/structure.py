"""Turns basic blocks into a tree of branches and loops.

        @p bra skip;                    not.pred q, p;
        add.f32 v, v, x;                If(q): add.f32 v1, v0, x;
    skip:                               selp.b32 v2, v1, v0, q;

A block goes inside the block that dominates it: in line if it always follows, else in an `If`.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxkern._autodiff.code import Code
from jaxkern._autodiff.tree import FALSE, TRUE, Underivable, constant
from jaxkern._ptx import control, ir, opcodes
from jaxkern._ptx.ir import Instruction, Register

Translate = Callable[[Instruction, Instruction], list[Register]]
"""Builds an instruction, given as it was and with its sources renamed, and gives its results."""

_DEEPEST = 24  # Further branches follow one another, since passes recurse into each level.


class _Edge(NamedTuple):
    """A way into a block."""

    conditions: tuple[Register, ...]  # of each branch around its origin, and then its own
    values: dict[Register, Register]  # of the registers that are written in several places


class _Region:
    """A loop's body or the whole function, with each loop inside it as one node."""

    def __init__(self, graph: control.Graph, loop: control.NaturalLoop | None) -> None:
        self.head = loop.head if loop else None
        inner = {h: each for h, each in graph.loops.items() if each.parent == self.head}
        hidden = {block for each in inner.values() for block in each.blocks - {each.head}}
        members = sorted(loop.blocks, key=graph.rank.__getitem__) if loop else graph.order
        self.blocks = [block for block in members if block not in hidden]
        places, end = {block: i for i, block in enumerate(self.blocks)}, len(self.blocks)
        edges = []
        for block in self.blocks:
            own = inner[block].blocks if block in inner else frozenset()
            leaving = [s for b in own or [block] for s in graph.successors[b] if s not in own]
            edges.append([places.get(s) or end for s in leaving] or [end])
        self.graph = control.Graph([*edges, []])
        self.children = collections.defaultdict(list)
        for node in self.graph.order[1:]:
            if node != end:
                self.children[self.graph.dominator[node]].append(node)


def structure(function: ir.Function, code: Code, translate: Translate) -> None:
    _Structurer(function, code, translate).region(None, {})


class _Structurer:
    def __init__(self, function: ir.Function, code: Code, translate: Translate) -> None:
        self.function, self.code, self.translate = function, code, translate
        self.graph = _graph(function)
        if not self.graph.is_reducible:
            latch = next(a for a, b in self.graph.back_edges if not self.graph.dominates(b, a))
            raise Underivable(
                _location(function.blocks[latch]),
                "This jumps into the middle of a loop.",
                "Write the loop without `goto`",
            )
        self.variables = self._variables()
        self.once: dict[Register, Register] = {}  # the other registers
        self.conditions: tuple[Register, ...] = ()
        self.edges: dict[int, list[_Edge]] = collections.defaultdict(list)

    def _variables(self) -> set[Register]:
        """The registers that are not written just once, before all that reads them."""
        homes: dict[Register, int] = {}
        found = set()
        for index in self.graph.order:
            for each in self.function.blocks[index].instructions:
                for source in opcodes.reads(each):
                    if source not in homes or not self.graph.dominates(homes[source], index):
                        found.add(source)
                for result in opcodes.writes(each):
                    if result in homes or each.guard:
                        found.add(result)
                    homes[result] = index
        return found

    def region(self, loop: control.NaturalLoop | None, values: dict[Register, Register]) -> None:
        region = _Region(self.graph, loop)
        pending = self._chain(region, 0, values)
        while pending:
            pending[:1] = self._guarded(region, pending[0])

    def _chain(self, region: _Region, node: int, values: dict[Register, Register]) -> list[int]:
        """Builds a node and all that it dominates, but for the nodes that it gives back."""
        while True:
            block = region.blocks[node]
            if block in self.graph.loops and block != region.head:
                self._loop(self.graph.loops[block], values)
            else:
                self._block(block, values)
            pending = list(region.children[node])
            if len(self.conditions) > _DEEPEST:
                return pending
            follower = region.graph.post_dominator.get(node)
            while pending and pending[0] != follower:
                pending[:1] = self._guarded(region, pending[0])
            if len(pending) != 1:
                return pending
            node = pending[0]
            values = self._merged(self.edges.pop(region.blocks[node], []))

    def _guarded(self, region: _Region, node: int) -> list[int]:
        edges = self.edges.pop(region.blocks[node], [])
        condition = functools.reduce(self.code.either, map(self._taken, edges), FALSE)
        if condition == FALSE:
            return []
        values, outer = self._merged(edges), self.conditions
        self.conditions += (condition,)
        with self.code.when(condition):
            left = self._chain(region, node, values)
        self.conditions = outer
        return left

    def _taken(self, edge: _Edge) -> Register:
        """Whether the thread came that way. An inner condition counts only under the outer ones."""
        own = edge.conditions[len(self.conditions) :]
        return functools.reduce(self.code.both, own, TRUE)

    def _merged(self, edges: list[_Edge]) -> dict[Register, Register]:
        values = dict(edges[0].values) if edges else {}
        for edge in edges[1:]:
            for variable, value in edge.values.items():
                if values.setdefault(variable, value) != value:
                    values[variable] = self.code.select(self._taken(edge), value, values[variable])
        return values

    def _loop(self, loop: control.NaturalLoop, values: dict[Register, Register]) -> None:
        blocks = [self.function.blocks[index] for index in sorted(loop.blocks)]
        results = (r for b in blocks for each in b.instructions for r in opcodes.writes(each))
        changed = [result for result in dict.fromkeys(results) if result in self.variables]
        self.code.location = _location(self.function.blocks[loop.head])
        with self.code.loop() as node:
            carried = {
                each: self.code.carry(node, values.get(each) or constant(0, each.bits))
                for each in changed
            }
            self.region(loop, values | carried)
            latches = self.edges.pop(loop.head, [])
            node.again = functools.reduce(self.code.either, map(self._taken, latches), FALSE)
            last = self._merged(latches)
            self.code.advance(node, {new: last.get(old, new) for old, new in carried.items()})

    def _block(self, index: int, values: dict[Register, Register]) -> None:
        block = self.function.blocks[index]
        last = control.jump(block)
        for instruction in block.instructions:
            self.code.location = instruction.location
            if instruction is not last or instruction.opcode == "trap":
                self._instruction(instruction, values)
        successors = self.graph.successors[index]
        for successor, condition in zip(successors, self._ways(last, values), strict=False):
            if condition != FALSE:
                self.edges[successor].append(_Edge((*self.conditions, condition), values))

    def _ways(self, last: Instruction | None, values: dict[Register, Register]) -> list[Register]:
        """The condition of going to each successor."""
        if last is None or (last.opcode == "trap" and not last.guard):
            return [TRUE]
        taken = self._operand(last.guard, values) if last.guard else TRUE
        assert isinstance(taken, Register)
        ways = [taken]
        if last.opcode == "brx":
            index = self._operand(last.operands[0], values)
            cases = range(len(control.targets(self.function, last)))
            ways = [self.code.both(taken, self.code.op(1, "setp.eq.u32", index, i)) for i in cases]
        return [*ways, self.code.negation(taken)]

    def _operand(self, operand: ir.Operand, values: dict[Register, Register]) -> ir.Operand:
        def current(leaf: Register | ir.Name) -> ir.Operand:
            if isinstance(leaf, ir.Name):
                return leaf
            return values.get(leaf) or self.once.get(leaf) or constant(0, leaf.bits)

        renamed = ir.substituted(operand, current)
        if isinstance(renamed, ir.Modified) and renamed.prefix == "!":
            return self.code.op(1, "not.pred", renamed.base)
        return renamed

    def _instruction(self, old: Instruction, values: dict[Register, Register]) -> None:
        first = opcodes.has_result(old)
        sources = [self._operand(operand, values) for operand in old.operands[first:]]
        new = old._replace(operands=(*old.operands[:first], *sources), guard=None, pragmas=())
        guard = self._operand(old.guard, values) if old.guard else TRUE
        assert isinstance(guard, Register)
        if guard == FALSE:
            return
        with self.code.when(guard):
            results = self.translate(old, new)
        for target, result in zip(opcodes.writes(old), results, strict=True):
            if guard != TRUE and target in values:
                result = self.code.select(guard, result, values[target])
            (values if target in self.variables else self.once)[target] = result


def _graph(function: ir.Function) -> control.Graph:
    """With one more block for the end, to which every `ret` leads as a jump does."""
    graph, end = control.graph(function), len(function.blocks) - 1
    successors = [list(row) for row in graph.successors]
    for index, block in enumerate(function.blocks[:end]):
        last = control.jump(block)
        if last is None or last.opcode in ("bra", "brx"):
            continue
        successors[index].insert(0, end)
        # Nothing runs after a trap, so it may as well rejoin the way that avoids it. What follows
        # an `assert` then runs in all threads, as far as its barriers are concerned.
        before = graph.predecessors[index]
        if last.opcode == "trap" and not last.guard and len(before) == 1:
            others = [each for each in graph.successors[before[0]] if each != index]
            if len(others) == 1 and graph.rank[others[0]] > graph.rank[before[0]]:
                successors[index] = others
    return control.Graph(successors)


def with_end(function: ir.Function) -> ir.Function:
    """The function with an empty first and last block, which `structure` relies on."""
    return function._replace(blocks=(ir.Block("", ()), *function.blocks, ir.Block("", ())))


def _location(block: ir.Block) -> ir.Location | None:
    places = (each.location for each in block.instructions)
    return next((place for place in places if place and place.line), None)
