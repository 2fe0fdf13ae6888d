"""Finds the threads of a block that provably do nothing, given what a launch knows.

Each thread is run from the kernel's start on the integers that are known: its indices, the
launch's sizes and the arguments that were passed by value. Where a branch depends on anything
else, both ways are tried. It is idle if every way ends before it has had an effect.
"""

import itertools
from collections.abc import Iterator

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.analysis import Extent
from jaxkern._ptx.known import Evaluator, Known, Values
from jaxkern._ptx.opcodes import Effect

_MOST_STEPS = 256  # A thread that takes longer to end counts as busy.


def busy_threads(entry: ir.Function, known: Known) -> Iterator[Extent]:
    """The x, y and z of each thread that may have an effect in some block, the last one first."""
    kernel = _Kernel(entry, known)
    indices = [ir.Name(f"%tid.{axis}") for axis in "xyz"]
    for z, y, x in itertools.product(*(reversed(range(size)) for size in reversed(known.block))):
        if not kernel.is_idle(kernel.evaluator.start | dict(zip(indices, (x, y, z), strict=True))):
            yield x, y, z


def is_plain_barrier(instruction: ir.Instruction) -> bool:
    """Whether it is `__syncthreads()`, which counts threads that have ended as having come."""
    return (
        instruction.opcode in ("bar", "barrier")
        and set(instruction.modifiers) - {"cta", "aligned"} == {"sync"}
        and instruction.operands == (0,)
    )


class _Kernel:
    def __init__(self, entry: ir.Function, known: Known) -> None:
        self.code: list[ir.Instruction] = []
        self.labels: dict[ir.Operand, int] = {}
        for block in entry.blocks:
            self.labels[ir.Name(block.label)] = len(self.code)
            self.code += block.instructions
        self.evaluator = Evaluator(entry, known)

    def is_idle(self, start: Values) -> bool:
        ways = [(0, start)]
        for _ in range(_MOST_STEPS):
            if not ways:
                return True
            at, values = ways.pop()
            if at == len(self.code):
                continue
            instruction = self.code[at]
            runs = _holds(instruction.guard, values)
            if runs is not True:
                ways.append((at + 1, dict(values)))
            if runs is False or instruction.opcode in ("ret", "exit"):
                continue
            if instruction.opcode == "bra" and instruction.operands[0] in self.labels:
                ways.append((self.labels[instruction.operands[0]], values))
            elif _is_harmless(instruction):
                results = self.evaluator.results(instruction, values)
                for register in opcodes.writes(instruction):
                    values.pop(register, None)
                ways.append((at + 1, values | results))
            else:
                return False
        return False


def _is_harmless(instruction: ir.Instruction) -> bool:
    if instruction.opcode == "ld":
        return "mmio" not in instruction.modifiers
    return opcodes.effect(instruction) in Effect.CARRY or is_plain_barrier(instruction)


def _holds(guard: ir.Guard | None, values: Values) -> bool | None:
    if guard is None:
        return True
    if isinstance(guard, ir.Modified):
        return not values[guard.base] if guard.base in values else None
    return bool(values[guard]) if guard in values else None
