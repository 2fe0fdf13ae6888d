"""The reverse of each access: a load adds to the shadow, and a store takes from it.

Threads may share a place, so both are atomic unless the offsets prove that they do not. Several
threads may even store one value to one place, and only the first to come back takes its cotangent.
"""

from __future__ import annotations

from collections.abc import Sequence

from jaxkern._autodiff import shadows, tree
from jaxkern._autodiff.activity import is_sum
from jaxkern._autodiff.code import Code, number
from jaxkern._autodiff.shadows import Cells, Shadows
from jaxkern._autodiff.threads import size_of
from jaxkern._autodiff.tree import If, Memory, Start
from jaxkern._autodiff.values import total
from jaxkern._ptx.ir import Instruction, Register


class Adjoints:
    """Other launches add to the shadows of `summed` too, so none of their places is our own."""

    def __init__(
        self,
        own: Shadows,
        outputs: Sequence[str],
        exits: list[If],
        code: Code,
        summed: Sequence[str] = (),
    ) -> None:
        self.shadows, self.outputs, self.exits, self.code = own, outputs, exits, code
        self.activity, self.threads = own.activity, own.activity.threads
        accesses = self.threads.accesses
        # The inputs that the kernel only loads, and the outputs that it only stores.
        self.sources = {
            name
            for name in own.activity.inputs
            if name not in outputs and all(each.opcode == "ld" for each in accesses[name])
        }
        self.sinks = {
            name
            for name in outputs
            if name not in own.activity.inputs and not any(map(tree.loads, accesses[name]))
        }
        self.unshared = self.sources.difference(summed)
        self.covered = set(filter(self._is_covered, self.unshared))

    def _is_covered(self, name: str) -> bool:
        """Whether the loads read each byte just once, so that the shadow need not start as zero."""
        read = 0
        for access in self.threads.accesses[name]:
            count = self.threads.count(access) if self._is_sole(access) else None
            if count is None or not {*self.exits} <= {*self.threads.context(access).around}:
                return False
            read += count * size_of(access)
        return read == self.activity.memories[name].size

    def _is_sole(self, access: Instruction) -> bool:
        is_whole = size_of(access) >= self.shadows.of[tree.memory_of(access) or ""].grain
        return is_whole and self.threads.is_alone(access)

    def memories(self) -> dict[str, Memory]:
        found = []
        for name in self.shadows.of:
            start = Start.ANY if name in self.covered else Start.ZERO
            start = Start.GIVEN if name in self.outputs else start
            found.append(self.shadows.memory(name, start, name in self.activity.inputs))
        return {memory.name: memory for memory in found}

    def give(self, load: Instruction, run: Cells, values: list[Register | None]) -> None:
        """Adds the cotangents of what was loaded. None is zero."""
        code, name = self.code, tree.memory_of(load) or ""
        filled = [value or number(0, run.bits) for value in values]
        if not any(values) and name not in self.covered:
            return
        if name in self.unshared and self._is_sole(load):
            shadows.store(code, run, filled)
        elif name not in self.sources and self.threads.is_private(load):
            pairs = zip(shadows.load(code, run), filled, strict=True)
            shadows.store(code, run, [total(code, *pair) for pair in pairs])
        else:
            how = "together." if self.threads.is_warp_wide(load) else ""
            how += "whole." if how and self.threads.has_whole_warps(load) else ""
            shadows.add(code, run, filled, how)

    def take(self, store: Instruction, run: Cells, left: list[Register]) -> list[Register]:
        """The cotangents of what was stored. Those of what it overwrote are `left`."""
        name = tree.memory_of(store) or ""
        if is_sum(store) or (name in self.sinks and self._is_sole(store)):
            return shadows.load(self.code, run)
        if not self.threads.is_private(store):
            return shadows.exchange(self.code, run, left)
        values = shadows.load(self.code, run)
        shadows.store(self.code, run, left)
        return values
