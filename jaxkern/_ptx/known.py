"""Evaluates integer instructions on what a launch knows: its sizes, and its arguments."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.analysis import Extent

# By the spelling without its types. Operands have their sign, and results are cut to their width.
_RULES: dict[str, Callable[..., Any]] = {
    "mov": operator.pos,
    "cvt": operator.pos,
    "neg": operator.neg,
    "abs": abs,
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


class Evaluator:
    """`start` holds the special registers that are the same for all threads."""

    def __init__(self, entry: ir.Function, known: Known) -> None:
        pairs = zip(entry.parameters, known.parameters, strict=True)
        self.parameters: dict[object, Sequence[int | None]] = {p.operand: b for p, b in pairs}
        self.start: Values = {}
        for axis, blocks, threads in zip("xyz", known.grid, known.block, strict=True):
            self.start |= {ir.Name(f"%nctaid.{axis}"): blocks, ir.Name(f"%ntid.{axis}"): threads}
            if blocks == 1:
                self.start[ir.Name(f"%ctaid.{axis}")] = 0

    def results(self, instruction: ir.Instruction, values: Values) -> Values:
        """Those of the instruction's results that follow from `values`, if it runs."""
        is_load = instruction.opcode == "ld"
        results = self._loaded(instruction) if is_load else _computed(instruction, values)
        return {
            result: value % 2**result.bits
            for result, value in results
            if isinstance(result, ir.Register) and "." not in result.type
        }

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


def _computed(instruction: ir.Instruction, values: Values) -> list[tuple[ir.Operand, int]]:
    """The result with its value, or nothing if that is not known."""
    types = opcodes.types(instruction)
    name = ".".join(word for word in instruction.spelling.split(".") if word not in types)
    if name not in _RULES or not types or not all(map(is_integer, types)):
        return []
    result, *operands = instruction.operands
    sources = [x if isinstance(x, int) else values.get(x) for x in operands]
    if None in sources or (instruction.opcode == "setp" and len(sources) != 2):
        return []
    numbers = [as_type(types[-1], bits) for bits in sources if bits is not None]
    if name in ("shl", "shr"):
        numbers[1] = as_type("u32", sources[1] or 0)
    value = _RULES[name](*numbers)
    if value is None:
        return []
    return [(result, value if name == "mul.wide" else as_type(types[0], value))]


def is_integer(kind: str) -> bool:
    return kind == "pred" or (kind[0] in "bsu" and kind[1:].isdigit())


def as_type(kind: str, value: int) -> int:
    """The number that the low bits of `value` are in that type."""
    bits = 1 if kind == "pred" else int(kind[1:])
    value %= 2**bits
    return value - 2**bits if kind[0] == "s" and value >= 2 ** (bits - 1) else value
