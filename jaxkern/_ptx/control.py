"""Control flow: which block may follow which, dominators and loops. Blocks go by their index."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxkern._ptx import ir
from jaxkern._ptx.opcodes import Effect, effect


class NaturalLoop(NamedTuple):
    head: int
    blocks: frozenset[int]  # with those of the loops inside it
    parent: int | None  # the head of the loop around it


class Graph:
    """A directed graph that starts at node 0. Its facts cover the nodes that can be reached."""

    def __init__(self, successors: Sequence[Sequence[int]]) -> None:
        self.successors = successors

    @functools.cached_property
    def order(self) -> list[int]:
        """Reverse postorder: a node comes before its successors, but for the edges back."""
        seen, finished = {0}, []
        stack = [(0, reversed(self.successors[0]))]
        while stack:
            following = next((node for node in stack[-1][1] if node not in seen), None)
            if following is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(following)
                stack.append((following, reversed(self.successors[following])))
        return finished[::-1]

    @functools.cached_property
    def rank(self) -> dict[int, int]:
        """Each node's place in `order`."""
        return {node: place for place, node in enumerate(self.order)}

    @functools.cached_property
    def predecessors(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in self.successors]
        for node in self.order:
            for following in dict.fromkeys(self.successors[node]):
                found[following].append(node)
        return found

    @functools.cached_property
    def dominator(self) -> dict[int, int]:
        """The nearest other node on every path to each node. That of the start is itself."""
        parent, rank, changed = {0: 0}, self.rank, True

        def common(a: int, b: int) -> int:
            while a != b:
                a, b = (parent[a], b) if rank[a] > rank[b] else (a, parent[b])
            return a

        while changed:
            changed = False
            for node in self.order[1:]:
                # From the latest, so that many exits to one block cost one walk up the tree.
                known = [each for each in reversed(self.predecessors[node]) if each in parent]
                found = functools.reduce(common, known)
                changed |= parent.get(node) != found
                parent[node] = found
        return parent

    def dominates(self, a: int, b: int) -> bool:
        while self.rank[b] > self.rank[a]:
            b = self.dominator[b]
        return a == b

    @functools.cached_property
    def post_dominator(self) -> dict[int, int | None]:
        """The nearest other node on every path to an end, for nodes that have such a path."""
        ends = [node + 1 for node in self.order if not self.successors[node]]
        backwards = Graph([ends, *([each + 1 for each in row] for row in self.predecessors)])
        return {n - 1: d - 1 if d else None for n, d in backwards.dominator.items() if n}

    @functools.cached_property
    def back_edges(self) -> list[tuple[int, int]]:
        rank = self.rank
        return [(a, b) for a in self.order for b in self.successors[a] if rank[b] <= rank[a]]

    @property
    def is_reducible(self) -> bool:
        """Whether every cycle is entered through one node. Only then is each a loop."""
        return all(self.dominates(head, latch) for latch, head in self.back_edges)

    @functools.cached_property
    def loops(self) -> dict[int, NaturalLoop]:
        """By their heads, the outer ones first."""
        bodies: dict[int, set[int]] = {}
        for latch, head in self.back_edges:
            if self.dominates(head, latch):
                body, pending = bodies.setdefault(head, {head}), [latch]
                while pending:
                    if (node := pending.pop()) not in body:
                        body.add(node)
                        pending += self.predecessors[node]
        innermost: dict[int, int] = {}
        loops = {}
        for head in sorted(bodies, key=self.rank.__getitem__):
            loops[head] = NaturalLoop(head, frozenset(bodies[head]), innermost.get(head))
            innermost |= dict.fromkeys(bodies[head], head)
        return loops


def jump(block: ir.Block) -> ir.Instruction | None:
    """The instruction that ends the block, unless it just runs into the next."""
    last = block.instructions[-1] if block.instructions else None
    return last if last and Effect.JUMPS in effect(last) else None


def targets(function: ir.Function, branch: ir.Instruction) -> list[str]:
    """The labels that a jump may go to."""
    names = [operand.name for operand in branch.operands if isinstance(operand, ir.Name)]
    if branch.opcode != "brx":
        return names
    tables = (t for t in function.tables if isinstance(t, ir.Targets) and t.name in names)
    return [label for table in tables for label in table.names]


def graph(function: ir.Function) -> Graph:
    """A block's successors are the targets of its jump, and then the next block."""
    indices = {block.label: index for index, block in enumerate(function.blocks)}
    successors = []
    for index, block in enumerate(function.blocks):
        last = jump(block)
        found = [indices[label] for label in targets(function, last)] if last else []
        if (last is None or last.guard) and index + 1 < len(function.blocks):
            found.append(index + 1)
        successors.append(found)
    return Graph(successors)
