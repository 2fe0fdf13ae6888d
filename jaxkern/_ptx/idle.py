"""Finds the threads of a block that provably do nothing, given what a launch knows.

Each thread is run from the kernel's start on the integers that are known: its indices, the
launch's sizes and the arguments that were passed by value. Where a branch depends on anything
else, both ways are tried. It is idle if every way ends before it has had an effect.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.analysis import Extent
from jaxkern._ptx.opcodes import Effect

_MOST_STEPS = 256  # A thread that takes longer to end counts as busy.

# By the spelling without its types. Operands have their sign, and results are cut to their width.
_RULES: dict[str, Callable[..., Any]] = {
    "mov": operator.pos,
    "cvt": operator.pos,
    "neg": operator.neg,
    "not": operator.invert,
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
    "mul.lo": operator.mul,
    "mul.wide": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "selp": lambda a, b, chosen: a if chosen else b,
    # These give no answer outside the range where they plainly agree with Python's.
    "shl": lambda a, by: a << by if 0 <= by < 64 else None,
    "shr": lambda a, by: a >> by if 0 <= by < 64 else None,
    "div": lambda a, b: a // b if a >= 0 and b > 0 else None,
    "rem": lambda a, b: a % b if a >= 0 and b > 0 else None,
    **{f"setp.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}

Values = dict[ir.Operand, int]  # Of the registers and special registers that are known, as bits.


class Known(NamedTuple):
    """What is the same for every example of a launch."""

    grid: Extent
    block: Extent
    parameters: Sequence[Sequence[int | None]]  # Their bytes, with None for those that vary.


def busy_threads(entry: ir.Function, known: Known) -> Iterator[Extent]:
    """The x, y and z of each thread that may have an effect in some block, the last one first."""
    kernel = _Kernel(entry, known)
    sizes: Values = {}
    for axis, blocks, threads in zip("xyz", known.grid, known.block, strict=True):
        sizes |= {ir.Name(f"%nctaid.{axis}"): blocks, ir.Name(f"%ntid.{axis}"): threads}
        if blocks == 1:
            sizes[ir.Name(f"%ctaid.{axis}")] = 0
    indices = [ir.Name(f"%tid.{axis}") for axis in "xyz"]
    for z, y, x in itertools.product(*(reversed(range(size)) for size in reversed(known.block))):
        if not kernel.is_idle(sizes | dict(zip(indices, (x, y, z), strict=True))):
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
        pairs = zip(entry.parameters, known.parameters, strict=True)
        self.parameters: dict[object, Sequence[int | None]] = {p.operand: b for p, b in pairs}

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
                self._execute(instruction, values)
                ways.append((at + 1, values))
            else:
                return False
        return False

    def _execute(self, instruction: ir.Instruction, values: Values) -> None:
        is_load = instruction.opcode == "ld"
        results = self._loaded(instruction) if is_load else _computed(instruction, values)
        for register in opcodes.writes(instruction):
            values.pop(register, None)
        for result, value in results:
            if isinstance(result, ir.Register) and "." not in result.type:
                values[result] = value % 2**result.bits

    def _loaded(self, load: ir.Instruction) -> list[tuple[ir.Operand, int]]:
        result, address, *_ = load.operands
        if not (isinstance(address, ir.Address) and opcodes.space(load) == "param"):
            return []
        data, (size, _) = self.parameters.get(address.base, ()), opcodes.access(load)
        is_signed, results = load.modifiers[-1].startswith("s"), []
        for lane, register in enumerate(ir.lanes(result)):
            start = address.offset + lane * size
            found = [byte for byte in data[start : start + size] if byte is not None]
            if len(found) == size and start >= 0:
                results.append((register, int.from_bytes(found, "little", signed=is_signed)))
        return results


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


def _computed(instruction: ir.Instruction, values: Values) -> list[tuple[ir.Operand, int]]:
    """The result with its value, or nothing if that is not known."""
    types = opcodes.types(instruction)
    name = ".".join(word for word in instruction.spelling.split(".") if word not in types)
    if name not in _RULES or not types or not all(map(_is_integer, types)):
        return []
    result, *operands = instruction.operands
    sources = [x if isinstance(x, int) else values.get(x) for x in operands]
    if None in sources or (instruction.opcode == "setp" and len(sources) != 2):
        return []
    numbers = [_as(types[-1], bits) for bits in sources if bits is not None]
    if name in ("shl", "shr"):
        numbers[1] = _as("u32", sources[1] or 0)
    value = _RULES[name](*numbers)
    if value is None:
        return []
    return [(result, value if name == "mul.wide" else _as(types[0], value))]


def _is_integer(kind: str) -> bool:
    return kind == "pred" or (kind[0] in "bsu" and kind[1:].isdigit())


def _as(kind: str, value: int) -> int:
    """The number that the low bits of `value` are in that type."""
    bits = 1 if kind == "pred" else int(kind[1:])
    value %= 2**bits
    return value - 2**bits if kind[0] == "s" and value >= 2 ** (bits - 1) else value
