"""Builds divisions by a constant as multiplications, which ptxas does not do by itself.

div.u32 %q, %n, 37;             mul.hi.u32 %t, %n, m;       // m is 2^(32 + s) / 37, rounded up
                                shr.u32 %q, %t, s;

The results are exact for every dividend (Granlund and Montgomery, 1994).
"""

from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder


def quotient(code: Builder, kind: str, dividend: ir.Operand, divisor: int) -> ir.Operand:
    """Rounds towards zero. `kind` is such as "s32", and the divisor is positive."""
    if divisor == 1:
        return dividend
    return (_signed if kind[0] == "s" else _unsigned)(code, int(kind[1:]), dividend, divisor)


def remainder(code: Builder, kind: str, dividend: ir.Operand, divisor: int) -> ir.Operand:
    bits = int(kind[1:])
    if kind[0] == "u" and divisor.bit_count() == 1:
        return code.value(bits, f"and.b{bits}", dividend, divisor - 1)
    whole = code.value(bits, f"mul.lo.{kind}", quotient(code, kind, dividend, divisor), divisor)
    return code.value(bits, f"sub.{kind}", dividend, whole)


def _multiplier(bits: int, divisor: int, spare: int) -> tuple[int, int]:
    """The least m and s that make n m / 2^(bits + s) the quotient of n up to 2^(bits - spare)."""
    shift = 0
    while True:
        multiplier = 2 ** (bits + shift) // divisor + 1
        if multiplier * divisor - 2 ** (bits + shift) <= 2 ** (shift + spare):
            return multiplier, shift
        shift += 1


def _unsigned(code: Builder, bits: int, dividend: ir.Operand, divisor: int) -> ir.Register:
    def value(opcode: str, *operands: ir.Operand) -> ir.Register:
        return code.value(bits, f"{opcode}.u{bits}", *operands)

    if divisor.bit_count() == 1:
        return value("shr", dividend, divisor.bit_length() - 1)
    multiplier, shift = _multiplier(bits, divisor, 0)
    high = value("mul.hi", dividend, multiplier % 2**bits)
    if multiplier >= 2**bits:  # Its top bit adds the dividend. Halving keeps that sum in range.
        high, shift = value("add", value("shr", value("sub", dividend, high), 1), high), shift - 1
    return value("shr", high, shift)


def _signed(code: Builder, bits: int, dividend: ir.Operand, divisor: int) -> ir.Register:
    def value(opcode: str, *operands: ir.Operand) -> ir.Register:
        return code.value(bits, f"{opcode}.s{bits}", *operands)

    multiplier, shift = _multiplier(bits, divisor, 1)
    if multiplier < 2 ** (bits - 1):
        high = value("mul.hi", dividend, multiplier)
    else:
        high = value("add", value("mul.hi", dividend, multiplier - 2**bits), dividend)
    is_negative = code.value(bits, f"shr.u{bits}", dividend, bits - 1)
    return value("add", value("shr", high, shift), is_negative)
