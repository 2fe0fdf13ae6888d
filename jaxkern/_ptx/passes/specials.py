"""Makes a kernel see other values in special registers such as `%ctaid.x`.

Each value is computed where it is read, from special registers and constants alone. So functions
need no new parameters, and ptxas merges the repeats.
"""

import math
from collections.abc import Callable, Sequence

from jaxkern._ptx import division, ir, opcodes
from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.passes.kernel import Unrewritable

Seen = Callable[[Builder, int], ir.Operand | None]
"""Builds the 32 bits that the kernel sees along an axis. None leaves them as they are."""

_AXES = {"x": 0, "y": 1, "z": 2, "r": 0, "g": 1, "b": 2}
_SCALARS = ("%dynamic_smem_size",)
_READERS = ("mov", "cvt")  # Only these may read a special register.


def with_specials(function: ir.Function, seen: dict[str, Seen]) -> ir.Function:
    def replace(code: Builder, instruction: ir.Instruction) -> None:
        def change(leaf: ir.Register | ir.Name) -> ir.Operand:
            name, _, selector = leaf.name.partition(".")
            if isinstance(leaf, ir.Register) or name not in seen:
                return leaf
            if not selector and name not in _SCALARS:
                raise Unrewritable(f"the kernel reads `{name}` as a vector")
            value = seen[name](code, _AXES.get(selector, 0)) if selector not in ("w", "a") else None
            if isinstance(value, ir.Register) and opcodes.types(instruction)[-1].endswith("16"):
                return code.value(16, "cvt.u16.u32", value)  # Old PTX reads indices as 16 bits.
            return leaf if value is None else value

        code.add(instruction.renamed(change) if instruction.opcode in _READERS else instruction)

    return rebuilt(function, replace)


def special(code: Builder, name: str) -> ir.Register:
    return code.value(32, "mov.u32", ir.Name(name))


def digit(code: Builder, index: ir.Register, sizes: Sequence[int], axis: int) -> ir.Operand:
    """The coordinate along `axis` of a linear index, where the first axis is the fastest."""
    if sizes[axis] == 1:
        return 0
    return division.remainder(
        code, "u32", quotient(code, index, math.prod(sizes[:axis])), sizes[axis]
    )


def quotient(code: Builder, index: ir.Register, divisor: int) -> ir.Register:
    result = division.quotient(code, "u32", index, divisor)
    assert isinstance(result, ir.Register)
    return result
