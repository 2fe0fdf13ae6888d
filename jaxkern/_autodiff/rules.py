"""The table of derivatives: the slope of each float instruction and function in each argument.

A rule takes the arguments and the result `r`. It is written with instructions that have rules
themselves, which is all that higher derivatives need. Kinks follow JAX.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxkern._autodiff.code import float_of
from jaxkern._autodiff.values import Number, Real
from jaxkern._ptx.ir import Register

Rule = Callable[..., Any]  # It gives one slope, or a tuple with None for an integer argument.

_LN2, _LN10, _PI = math.log(2), math.log(10), math.pi
_ROOT_PI, _ROOT_2PI = math.sqrt(math.pi), math.sqrt(2 * math.pi)


def _call(name: str, *arguments: Real | Register | int) -> Real:
    """A function of `FUNCTIONS`."""
    first = next(x for x in arguments if isinstance(x, Real))
    sources = [x.register if isinstance(x, Real) else x for x in arguments]
    return Real(first.code, first.code.op(first.bits, f"jk.{name}.f{first.bits}", *sources))


def _plus(x: Real, n: Register | int, more: int) -> Register:
    return x.code.op(32, "add.s32", n, more)


def _real(x: Real, n: Register | int) -> Real:
    return Real(x.code, x.code.op(x.bits, f"cvt.rn.f{x.bits}.s32", n))


def _picked(x: Real, y: Real, r: Real) -> tuple[Real, Real]:
    """Of a minimum or a maximum. A tie is shared."""
    share = x.if_is(y, 0.5, 1)
    return x.if_is(r, share, 0), y.if_is(r, share, 0)


def _flipped(x: Real, r: Real) -> Real:
    """1 or -1, as `r` has the sign of `x` or not."""
    bits = x.code.op(x.bits, f"xor.b{x.bits}", x.register, r.register)
    return x.where(x.code.op(1, f"setp.lt.s{x.bits}", bits, 0), -1, 1)


def _quotient(x: Real, y: Real, r: Real) -> tuple[Real, Real]:
    """By an infinite divisor the slope is 0, whatever the quotient is."""
    # An approximate quotient has made the reciprocal, which ptxas sees if it is spelt alike.
    own = r.code.definitions.get(r.register)
    if own is not None and own.spelling.startswith("div.approx"):
        inverse = y.like(1).apply(own.spelling.removesuffix(".f32"), y)
    else:
        inverse = 1 / y
    return inverse, inverse.apply("jk.times", -r)


def _power(name: str, logarithm: Callable[[Real], Real]) -> Rule:
    def rule(x: Real, y: Real, r: Real) -> tuple[Number, Real]:
        by_exponent = x.if_is(0, 0, r * logarithm(x))
        known = float_of(y.register)
        if known in (2, 3):
            return (2 * x if known == 2 else 3 * x * x), by_exponent
        lower = _call(name, x, y - 1)
        if name == "fast_pow":  # It gives NaN for 0 to the power 0.
            lower = y.if_is(1, 1, lower)
        return y.apply("jk.times", lower), by_exponent

    return rule


def _angle(y: Real, x: Real, r: Real) -> tuple[Real, Real]:
    inverse = _call("rhypot", x, y)  # The sum of the squares might overflow.
    return x * inverse * inverse, -y * inverse * inverse


def _norm(*arguments: Real) -> tuple[Real, ...]:
    *parts, r = arguments
    return tuple(r.if_is(0, 0, x / r) for x in parts)


def _inverse_norm(*arguments: Real) -> tuple[Real, ...]:
    *parts, r = arguments
    return tuple(-x * r * r * r for x in parts)


def _remainder(x: Real, y: Real, r: Real) -> tuple[float, Real]:
    turns = (r - x) / y
    return 1, turns.apply(f"cvt.rni.f{x.bits}")


def _bessel(name: str) -> Rule:
    def rule(n: Register, x: Real, r: Real) -> tuple[None, Real]:
        above = _call(name, _plus(x, n, 1), x)
        is_first = x.code.op(1, "setp.eq.s32", n, 0)
        below = x.where(is_first, -above, _call(name, _plus(x, n, -1), x))
        return None, (below - above) * 0.5

    return rule


def _erfcx(x: Real, r: Real) -> Real:
    """Far out, the two terms cancel, and an asymptotic series takes over."""
    series, step = x.like(0), 1 / (2 * x * x)
    for k in range(24 if x.bits == 64 else 8, 0, -1):
        series = (1 - 2 * k) * step * (1 + series)
    return x.where(x > 7, 2 / _ROOT_PI * series, 2 * x * r - 2 / _ROOT_PI)


def _first_order(x: Real, zeroth: Real, r: Real) -> Real:
    """Of a Bessel function of order 1. At 0 its series gives the slope and the next derivative."""
    return x.if_is(0, 0.5, zeroth - r / x)


INSTRUCTIONS: dict[str, Rule] = {
    "add": lambda x, y, r: (1, 1),
    "sub": lambda x, y, r: (1, -1),
    "mul": lambda x, y, r: (y, x),
    "fma": lambda x, y, z, r: (y, x, 1),
    "mad": lambda x, y, z, r: (y, x, 1),
    "div": _quotient,
    "neg": lambda x, r: -1,
    "abs": lambda x, r: x.where(x >= 0, 1, -1),
    "min": _picked,
    "max": _picked,
    "copysign": lambda sign, x, r: (0, _flipped(x, r)),
    "cvt": lambda x, r: 1,
    "rcp": lambda x, r: -r * r,
    "sqrt": lambda x, r: 0.5 / r,
    "rsqrt": lambda x, r: -0.5 * r * r * r,
    "ex2": lambda x, r: r * _LN2,
    "lg2": lambda x, r: (1 / _LN2) / x,
    "sin": lambda x, r: x.apply("cos.approx"),
    "cos": lambda x, r: -x.apply("sin.approx"),
    "tanh": lambda x, r: (1 - r) * (1 + r),
    # A product that is zero if its first factor is, or either one; and where a tangent starts.
    "jk.times": lambda x, y, r: (y, x),
    "jk.seed": lambda x, k, r: (1, None),
}


class MathFunction(NamedTuple):
    """`arguments` has an "f" for each float and an "i" for each int. Without a rule it is flat."""

    arguments: str
    rule: Rule | None
    gives_int: bool = False


_UNARY: dict[str, Rule] = {
    "exp": lambda x, r: r,
    "exp2": lambda x, r: r * _LN2,
    "exp10": lambda x, r: r * _LN10,
    "expm1": lambda x, r: _call("exp", x),
    "log": lambda x, r: 1 / x,
    "log2": lambda x, r: (1 / _LN2) / x,
    "log10": lambda x, r: (1 / _LN10) / x,
    "log1p": lambda x, r: 1 / (1 + x),
    "rsqrt": INSTRUCTIONS["rsqrt"],
    "frsqrt_rn": INSTRUCTIONS["rsqrt"],
    "cbrt": lambda x, r: (1 / 3) / (r * r),
    "rcbrt": lambda x, r: -1 / 3 * r / x,
    "sin": lambda x, r: _call("cos", x),
    "cos": lambda x, r: -_call("sin", x),
    "tan": lambda x, r: 1 + r * r,
    "sinpi": lambda x, r: _PI * _call("cospi", x),
    "cospi": lambda x, r: -_PI * _call("sinpi", x),
    "asin": lambda x, r: _call("rsqrt", (1 - x) * (1 + x)),
    "acos": lambda x, r: -_call("rsqrt", (1 - x) * (1 + x)),
    "atan": lambda x, r: 1 / (1 + x * x),
    "sinh": lambda x, r: _call("cosh", x),
    "cosh": lambda x, r: _call("sinh", x),
    "tanh": INSTRUCTIONS["tanh"],
    "asinh": lambda x, r: _call("rhypot", x, x.like(1)),
    "acosh": lambda x, r: _call("rsqrt", x - 1) * _call("rsqrt", x + 1),
    "atanh": lambda x, r: 1 / ((1 - x) * (1 + x)),
    "erf": lambda x, r: 2 / _ROOT_PI * _call("exp", -x * x),
    "erfc": lambda x, r: -2 / _ROOT_PI * _call("exp", -x * x),
    "erfcx": _erfcx,
    "erfinv": lambda x, r: _ROOT_PI / 2 * _call("exp", r * r),
    "erfcinv": lambda x, r: -_ROOT_PI / 2 * _call("exp", r * r),
    "normcdf": lambda x, r: 1 / _ROOT_2PI * _call("exp", -0.5 * x * x),
    "normcdfinv": lambda x, r: _ROOT_2PI * _call("exp", 0.5 * r * r),
    "lgamma": lambda x, r: _call("polygamma", 0, x),
    "tgamma": lambda x, r: r * _call("polygamma", 0, x),
    "j0": lambda x, r: -_call("j1", x),
    "j1": lambda x, r: (_call("j0", x) - _call("jn", 2, x)) * 0.5,
    "y0": lambda x, r: -_call("y1", x),
    "y1": lambda x, r: _call("y0", x) - r / x,
    "cyl_bessel_i0": lambda x, r: _call("cyl_bessel_i1", x),
    "cyl_bessel_i1": lambda x, r: _first_order(x, _call("cyl_bessel_i0", x), r),
    "fraction": lambda x, r: 1,
    "mantissa": lambda x, r: x.if_is(0, 1, r / x),
}

# CUDA's library computes these with polynomials and bits, so a kernel is compiled with one
# instruction for each. The rest of the library is plain arithmetic.
FUNCTIONS: dict[str, MathFunction] = {
    **{name: MathFunction("f", rule) for name, rule in _UNARY.items()},
    "pow": MathFunction("ff", _power("pow", lambda x: _call("log", x))),
    "fast_pow": MathFunction("ff", _power("fast_pow", lambda x: x.apply("lg2.approx") * _LN2)),
    "powi": MathFunction(
        "fi",
        lambda x, n, r: (_real(x, n).apply("jk.times", _call("powi", x, _plus(x, n, -1))), None),
    ),
    "atan2": MathFunction("ff", _angle),
    "hypot": MathFunction("ff", _norm),
    "norm3d": MathFunction("fff", _norm),
    "norm4d": MathFunction("ffff", _norm),
    "rhypot": MathFunction("ff", _inverse_norm),
    "rnorm3d": MathFunction("fff", _inverse_norm),
    "rnorm4d": MathFunction("ffff", _inverse_norm),
    "fmod": MathFunction("ff", _remainder),
    "remainder": MathFunction("ff", _remainder),
    "nextafter": MathFunction("ff", lambda x, y, r: (1, 0)),
    "ldexp": MathFunction("fi", lambda x, n, r: (_call("ldexp", x.like(1), n), None)),
    "scalbn": MathFunction("fi", lambda x, n, r: (_call("ldexp", x.like(1), n), None)),
    "jn": MathFunction("if", _bessel("jn")),
    "yn": MathFunction("if", _bessel("yn")),
    "polygamma": MathFunction("if", lambda n, x, r: (None, _call("polygamma", _plus(x, n, 1), x))),
    "logb": MathFunction("f", None),
    "round": MathFunction("f", None),
    "ilogb": MathFunction("f", None, gives_int=True),
    "exponent": MathFunction("f", None, gives_int=True),
    "quotient": MathFunction("ff", None, gives_int=True),
}
