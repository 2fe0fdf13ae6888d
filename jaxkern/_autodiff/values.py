"""Floats that build their instructions by Python's operators, so that a rule reads as a formula."""

from __future__ import annotations

import dataclasses

from jaxkern._autodiff.code import Code, float_of, number
from jaxkern._ptx.ir import Register


@dataclasses.dataclass(frozen=True, eq=False)
class Real:
    """A float or a double. A comparison gives a predicate."""

    code: Code
    register: Register

    @property
    def bits(self) -> int:
        return self.register.bits

    def like(self, other: Number) -> Real:
        return other if isinstance(other, Real) else Real(self.code, number(other, self.bits))

    def apply(self, spelling: str, *others: Number) -> Real:
        """The instruction of that name, in its type."""
        sources = [self.register, *(self.like(other).register for other in others)]
        return Real(self.code, self.code.op(self.bits, f"{spelling}.f{self.bits}", *sources))

    def __add__(self, other: Number) -> Real:
        return self.apply("add", other)

    def __sub__(self, other: Number) -> Real:
        return self.apply("sub", other)

    def __mul__(self, other: Number) -> Real:
        return self.apply("mul", other)

    def __truediv__(self, other: Number) -> Real:
        return self.apply("div.full" if self.bits == 32 else "div.rn", other)

    def __radd__(self, other: float) -> Real:
        return self + other

    def __rsub__(self, other: float) -> Real:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Real:
        return self * other

    def __rtruediv__(self, other: float) -> Real:
        """The approximate reciprocal of a float is off by one bit at most, and far quicker."""
        inverse = self.apply("rcp.approx.ftz" if self.bits == 32 else "rcp.rn")
        return inverse if other == 1 else inverse * other

    def __neg__(self) -> Real:
        known = float_of(self.register)
        return self.apply("neg") if known is None else self.like(-known)

    def compare(self, relation: str, other: Number) -> Register:
        spelling = f"setp.{relation}.f{self.bits}"
        return self.code.op(1, spelling, self.register, self.like(other).register)

    def __gt__(self, other: Number) -> Register:
        return self.compare("gt", other)

    def __ge__(self, other: Number) -> Register:
        return self.compare("ge", other)

    def where(self, condition: Register, chosen: Number, other: Number) -> Real:
        """In its type."""
        pair = self.like(chosen).register, self.like(other).register
        return Real(self.code, self.code.select(condition, *pair))

    def if_is(self, value: Number, chosen: Number, other: Number) -> Real:
        return self.where(self.compare("eq", value), chosen, other)


Number = Real | float


def converted(code: Code, value: Register, bits: int) -> Register:
    """A float as a double, or the reverse."""
    if value.bits == bits:
        return value
    if (known := float_of(value)) == 0:
        return number(known, bits)
    return code.op(bits, "cvt.f64.f32" if bits == 64 else "cvt.rn.f32.f64", value)


def total(code: Code, a: Register | None, b: Register) -> Register:
    """None stands for zero."""
    if a is None or float_of(a) == 0:
        return b
    return a if float_of(b) == 0 else code.op(b.bits, f"add.f{b.bits}", a, b)
