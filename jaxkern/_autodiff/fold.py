"""What integer instructions and predicates give for constants."""

import functools
import operator
from collections.abc import Callable, Sequence

from jaxkern._autodiff.tree import signed
from jaxkern._ptx.ir import Instruction

COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge},
}


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_OPERATIONS: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "mul.wide": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": _quotient,
    "rem": lambda a, b: a - b * _quotient(a, b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "popc": int.bit_count,
}


@functools.cache
def _split(opcode: str, modifiers: tuple[str, ...]) -> tuple[str, str]:
    types = [m for m in modifiers if m == "pred" or (m[0] in "bsu" and m[1:].isdigit())]
    if not types or types[-1] != modifiers[-1] or len(types) != 1 + (opcode == "cvt"):
        return "", ""
    return ".".join((opcode, *modifiers[: -len(types)])), types[-1]


def integer_operation(instruction: Instruction) -> tuple[str, str]:
    """Such as ("mul.wide", "s32"), with the type of its sources. Empty for any other."""
    return _split(instruction.opcode, instruction.modifiers)


def width(kind: str) -> int:
    return 1 if kind == "pred" else int(kind[1:])


def as_type(value: int, kind: str) -> int:
    return signed(value, width(kind)) if kind[0] == "s" else value % 2 ** width(kind)


def evaluate(instruction: Instruction, values: Sequence[int]) -> int | None:
    """The result for sources with those bits, still to be cut to the register's width."""
    name, kind = integer_operation(instruction)
    if not name:
        return None
    numbers = [as_type(value, kind) for value in values]
    if name == "cvt":
        return as_type(numbers[0], instruction.modifiers[0])
    if name in ("shl", "shr"):
        count = min(values[1] % 2**32, 64)
        return numbers[0] << count if name == "shl" else numbers[0] >> count
    if name.startswith("setp.") and name[5:] in COMPARISONS:
        return COMPARISONS[name[5:]](*numbers)
    if name == "mul.hi":
        return numbers[0] * numbers[1] >> width(kind)
    if name not in _OPERATIONS or (name in ("div", "rem") and not numbers[1]):
        return None
    return _OPERATIONS[name](*numbers)
