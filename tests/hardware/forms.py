"""The instructions to compare, each with every combination of its modifiers."""

import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .values import width

INTEGERS = "s16|u16|s32|u32|s64|u64"
ALL_INTEGERS = f"s8|u8|{INTEGERS}"
BITS = "b16|b32|b64"
ROUND = "rn|rz|rm|rp"
TO_INTEGER = "rni|rzi|rmi|rpi"
ORDERED = "eq|ne|lt|le|gt|ge"
COMPARE = f"{ORDERED}|equ|neu|ltu|leu|gtu|geu|num|nan"


class Form(NamedTuple):
    """PTX that computes the registers d0, d1, ... from a0, a1, ..., with the kinds of each."""

    text: str
    results: tuple[str, ...]
    operands: tuple[str, ...]
    # For an approximate instruction, the error allowed, given the answer and the operands.
    error: Callable | None = None
    # Which cases the manual gives a result for, given the operands' bits.
    defined: Callable | None = None

    @property
    def name(self):
        return re.sub(r" d0(, a\d)*$", "", self.text) + " -> " + " ".join(self.results)


def forms(pattern, kinds, **more):
    """A form for each choice among the `(a|b)` in `pattern`.

    `kinds` reads "results <- operands". There and in `pattern`, `$1` repeats the first choice,
    `$T` is the last type named and `$W` is twice as wide. Operands left out are added in order.
    """
    pieces = re.split(r"\(([^()]*)\)", pattern)
    for choices in itertools.product(*(piece.split("|") for piece in pieces[1::2])):
        chosen = [*pieces]
        chosen[1::2] = choices
        text, spelled = "".join(chosen), kinds
        for number, choice in enumerate(choices, 1):
            text, spelled = (s.replace(f"${number}", choice) for s in (text, spelled))
        for letter, bits, packing in re.findall(r"\.(bf|[bfsu])(\d+)(x2)?\b", text)[-1:]:
            spelled = spelled.replace("$T", letter + bits + packing)
            spelled = spelled.replace("$W", f"{letter}{2 * int(bits)}")
        results, operands = (tuple(side.split()) for side in spelled.split("<-"))
        if " " not in text:
            text += " " + ", ".join(["d0", *(f"a{i}" for i in range(len(operands)))])
        yield Form(text, results, operands, **more)


UNARY, BINARY, TERNARY = "$T <- $T", "$T <- $T $T", "$T <- $T $T $T"


def integer_arithmetic():
    yield from forms(f"(add|sub|mul.lo|mul.hi|min|max).({INTEGERS})", BINARY)
    yield from forms(f"(div|rem).({INTEGERS})", BINARY, defined=lambda a, b: b != 0)
    yield from forms(f"(mad.lo|mad.hi|sad).({INTEGERS})", TERNARY)
    yield from forms("(abs|neg).(s16|s32|s64)", UNARY)
    yield from forms("mul.wide.(s16|u16|s32|u32)", "$W <- $T $T")
    yield from forms("mad.wide.(s16|u16|s32|u32)", "$W <- $T $T $W")
    yield from forms("(add|sub).sat.s32", BINARY)
    yield from forms("(mad|mad24).hi.sat.s32", TERNARY)
    yield from forms("mul24.(lo|hi).(s32|u32)", BINARY)
    yield from forms("mad24.(lo|hi).(s32|u32)", TERNARY)
    yield from forms("(dp4a|dp2a.lo|dp2a.hi).(s32|u32).(s32|u32)", TERNARY)
    chain = "$T $T $T <- $T $T $T $T"
    yield from forms(
        "(add|sub).cc.(u32|s32|u64|s64) d0, a0, a1; $1c.cc.$2 d1, a2, a3; $1c.$2 d2, a0, a3", chain
    )
    yield from forms(
        "mad.(lo|hi).cc.(u32|s32|u64|s64) d0, a0, a1, a2; madc.(lo|hi).cc.$2 d1, a0, a1, a3;"
        " madc.$3.$2 d2, a2, a3, a0",
        chain,
    )


def bit_manipulation():
    yield from forms(f"(and|or|xor).({BITS})", BINARY)
    yield from forms(f"(not|cnot).({BITS})", UNARY)
    yield from forms("(and|or|xor).pred", "pred <- pred pred")
    yield from forms("not.pred", "pred <- pred")
    yield from forms("(popc|clz).(b32|b64)", "u32 <- $T")
    yield from forms("brev.(b32|b64)", UNARY)
    yield from forms("bfind(|.shiftamt).(s32|u32|s64|u64)", "u32 <- $T")
    yield from forms(f"shl.({BITS})", "$T <- $T count")
    yield from forms(f"shr.({BITS}|{INTEGERS})", "$T <- $T count")
    yield from forms("shf.(l|r).(clamp|wrap).b32", "b32 <- b32 b32 count")
    yield from forms("bfe.(s32|u32)", "$T <- $T count count")
    yield from forms("bfi.b32", "$T <- $T $T count count")
    in_range = {"defined": lambda *operands: (operands[-2] < 256) & (operands[-1] < 256)}
    yield from forms("bfe.(s64|u64)", "$T <- $T count count", **in_range)
    yield from forms("bfi.b64", "$T <- $T $T count count", **in_range)
    yield from forms("szext.(clamp|wrap).(s32|u32)", "$T <- $T count")
    yield from forms("bmsk.(clamp|wrap).b32", "b32 <- count count")
    yield from forms("fns.b32 d0, a0, a1, (0|1|2|5|-1|-3)", "b32 <- b32 lane")
    yield from forms("lop3.b32 d0, a0, a1, a2, (0|0x1a|0x80|0x96|0xe8|0xfe)", TERNARY)
    yield from forms("prmt.b32(|.f4e|.b4e|.rc8|.ecl|.ecr|.rc16)", TERNARY)
    yield from forms("mov.b32 d0, {a0, a1}", "b32 <- b16 b16")
    yield from forms("mov.b64 d0, {a0, a1, a2, a3}", "b64 <- b16 b16 b16 b16")
    yield from forms("mov.b64 {d0, d1}, a0", "b32 b32 <- b64")
    yield from forms("mov.b64 {d0, _, d1, d2}, a0", "b16 b16 b16 <- b64")


def video():
    types = "(u32.u32.u32|s32.s32.s32)"
    yield from forms(f"v(add|sub|absdiff|min|max|avrg)(2|4).{types}(|.sat|.add)", TERNARY)
    yield from forms("vset(2|4).(u32.u32|s32.s32).(eq|lt|ge)(|.add)", TERNARY)
    yield from forms(f"v(add|sub|absdiff|min|max).{types}(|.sat)", BINARY)
    yield from forms(f"v(absdiff|min|max).{types}.(add|min|max)", TERNARY)
    yield from forms(f"vadd.{types}.add", TERNARY)
    yield from forms("v(shl|shr).u32.u32.u32.(clamp|wrap).add", "u32 <- u32 count u32")


def comparisons():
    test = "pred <- $T $T"
    yield from forms(f"setp.({ORDERED}).({INTEGERS})", test)
    yield from forms("setp.(lo|ls|hi|hs).(u16|u32|u64)", test)
    yield from forms(f"setp.(eq|ne).({BITS})", test)
    yield from forms(f"setp.({COMPARE}).(f16|ftz.f16|f32|ftz.f32|f64)", test)
    yield from forms(
        "setp.lt.(and|or|xor).(s32|f32|f64|f16x2) d0|d1, a0, a1, (|!)a2", "pred pred <- $T $T pred"
    )
    yield from forms("set.(eq|lt|ge).(u32|s32|f32).(s16|u32|s64|f32|f64)", "$2 <- $T $T")
    yield from forms("set.ltu.(and|or|xor)(|.ftz).u32.f32", "u32 <- f32 f32 pred")
    yield from forms("set.(eq|neu|lt|geu)(|.ftz).(f16|u32).f16", "$3 <- f16 f16")
    yield from forms("set.(eq|neu|lt|geu)(|.ftz).(f16x2|u32).f16x2", "$3 <- f16x2 f16x2")
    yield from forms(f"selp.({BITS}|f32|f64)", "$T <- $T $T pred")
    yield from forms("slct.(b16|u32|f32|s64).(s32|f32)", "$1 <- $1 $1 $2")
    yield from forms("slct.ftz.u32.f32", "u32 <- u32 u32 f32")
    classes = "finite|infinite|number|notanumber|normal|subnormal"
    yield from forms(f"testp.({classes}).(f32|f64)", "pred <- $T")


def float_arithmetic():
    yield from forms("(add|sub|mul)(|.rn|.rz|.rm|.rp)(|.ftz)(|.sat).f32", BINARY)
    yield from forms("(add|sub|mul)(|.rn|.rz|.rm|.rp).f64", BINARY)
    yield from forms(f"(fma|mad).({ROUND})(|.ftz)(|.sat).f32", TERNARY)
    yield from forms(f"(fma|mad).({ROUND}).f64", TERNARY)
    yield from forms(f"div.({ROUND}).(f32|ftz.f32|f64)", BINARY)
    yield from forms(f"(rcp|sqrt).({ROUND}).(f32|ftz.f32|f64)", UNARY)
    yield from forms("(abs|neg).(f32|ftz.f32|f64)", UNARY)
    yield from forms("copysign.(f32|f64)", BINARY)
    yield from forms("(min|max)(|.ftz)(|.NaN).(f32|f16|f16x2)", BINARY)
    yield from forms("(min|max).(f64|bf16|bf16x2|NaN.bf16|NaN.bf16x2)", BINARY)
    yield from forms("(add|sub|mul)(|.rn)(|.ftz)(|.sat).(f16|f16x2)", BINARY)
    yield from forms("fma.rn(|.ftz)(|.sat|.relu).(f16|f16x2)", TERNARY)
    yield from forms("fma.rn(|.relu).(bf16|bf16x2)", TERNARY)
    yield from forms("(abs|neg).(f16|f16x2|ftz.f16|ftz.f16x2|bf16|bf16x2)", UNARY)


def can_overflow(target, source):
    signs, bits = target[0] + source[0], int(target[1:]) - int(source[1:])
    return signs == "us" or bits < 0 or (signs == "su" and bits == 0)


def conversions():
    yield from forms(f"cvt.({ALL_INTEGERS}).({ALL_INTEGERS})", "$1 <- $2")
    for form in forms(f"cvt.sat.({ALL_INTEGERS}).({ALL_INTEGERS})", "$1 <- $2"):
        if can_overflow(*form.results, *form.operands):
            yield form
    yield from forms("cvt.(s8|u8|s16|u16).(s8|u8|s16|u16|s32)", "b32 <- b32")
    yield from forms(f"cvt.({ROUND}).(f16|f32|f64).({ALL_INTEGERS})", "$2 <- $3")
    yield from forms("cvt.rn.sat.(f16|f32|f64).s32", "$1 <- s32")
    yield from forms(f"cvt.({TO_INTEGER}).({ALL_INTEGERS}).(f16|f32|f64)", "$2 <- $3")
    yield from forms(f"cvt.({TO_INTEGER})(.ftz|.sat).(s16|s32|u32|s64|u64).f32", "$3 <- f32")
    yield from forms(
        "cvt(|.rni|.rzi|.rmi|.rpi)(|.sat).(f16.f16|f32.f32|ftz.f32.f32|f64.f64)", UNARY
    )
    yield from forms(f"cvt.({ROUND})(|.ftz)(|.sat).f32.f64", "f32 <- f64")
    yield from forms(f"cvt.({ROUND})(|.ftz)(|.sat).f16.f32", "f16 <- f32")
    yield from forms(f"cvt.({ROUND})(|.sat).f16.f64", "f16 <- f64")
    yield from forms("cvt(|.ftz)(|.sat).f32.f16", "f32 <- f16")
    yield from forms("cvt(|.ftz)(|.sat).f64.f32", "f64 <- f32")
    yield from forms("cvt.f64.f16", "f64 <- f16")
    yield from forms("cvt.f32.bf16", "f32 <- bf16")
    yield from forms("cvt.(rn|rz).bf16.f32", "bf16 <- f32")
    yield from forms("cvt.(rn|rz)(.relu|.satfinite|.relu.satfinite).(f16|bf16).f32", "$3 <- f32")
    yield from forms("cvt.(rn|rz)(|.relu)(|.satfinite).(f16x2|bf16x2).f32", "$4 <- f32 f32")
    yield from forms("cvt.rna(|.satfinite).tf32.f32", "tf32 <- f32")
    yield from forms("cvt.pack.sat.(u16|s16).s32", "b32 <- s32 s32")
    yield from forms("cvt.pack.sat.(u8|s8|u4|s4|u2|s2).s32.b32", "b32 <- s32 s32 b32")


def atomic(operation, kinds="$T $T <- $T $T", operands="a1"):
    """`cell` points to 8 bytes of global memory and `near` to 8 of shared, for this thread."""
    for space, cell in (("global", "[cell]"), ("shared", "[near]")):
        for form in forms(f"atom.{space}.{operation} d0, {cell}, {operands}", kinds):
            kind = f"{space}.b{width(form.operands[0])}"
            yield form._replace(text=f"st.{kind} {cell}, a0; {form.text}; ld.{kind} d1, {cell}")


def memory():
    yield from atomic("add.(u32|s32|u64|f32|f64|noftz.f16|noftz.f16x2)")
    yield from atomic("(min|max).(u32|s32|u64|s64)")
    yield from atomic("(inc|dec).u32")
    yield from atomic("(and|or|xor|exch).(b32|b64)")
    yield from atomic(f"cas.({BITS})", "$T $T <- $T $T $T", "a1, a2")
    yield from forms("st.b64 [cell], a0; ld.(s8|u8|s16|u16|s32|u32) d0, [cell]", "b64 <- b64")
    yield from forms("st.b64 [cell], a0; st.(u8|u16|u32) [cell], a1; ld.b64 d0, [cell]", BINARY)


def warp():
    shuffle = "shfl.sync.(up|down|bfly|idx).b32 d0|d1, a0, a1, (0|31|0x181f|0x1800|0x100f|7), -1"
    yield from forms(shuffle, "b32 pred <- b32 count")
    rare = "setp.ne.u32 p, a0, 0; "
    yield from forms(rare + "vote.sync.(all|any|uni).pred d0, (|!)p, -1", "pred <- lane")
    yield from forms("vote.sync.ballot.b32 d0, (|!)a0, -1", "b32 <- pred")
    yield from forms("match.any.sync.b32 d0, a0, -1", "b32 <- few")
    yield from forms("match.any.sync.b64 d0, a0, -1", "b32 <- b64")
    yield from forms("match.all.sync.(b32|b64) d0|d1, a1, -1", "b32 pred <- b32 $T")
    yield from forms("redux.sync.(add|min|max).(u32|s32) d0, a0, -1", UNARY)
    yield from forms("redux.sync.(and|or|xor).b32 d0, a0, -1", UNARY)
    yield from forms(
        "mov.u32 d0, %(laneid|lanemask_eq|lanemask_lt|lanemask_le|lanemask_gt|lanemask_ge)",
        "u32 <-",
    )
    yield from forms("movmatrix.sync.aligned.m8n8.trans.b16", "b32 <- b32")


def matrix():
    """Floats are small integers here: the manual leaves the rounding of their sums open."""

    def mma(shape, types, a, b, c):
        """Each of `a`, `b` and `c` is the kind and the number of a fragment's registers."""
        numbers = itertools.count()
        groups = [[f"d{i}" for i in range(c[1])]]
        groups += [[f"a{next(numbers)}" for _ in range(count)] for _, count in (a, b, c)]
        registers = ", ".join("{" + ", ".join(group) + "}" for group in groups)
        operands = " ".join(" ".join([kind] * count) for kind, count in (a, b, c))
        results = " ".join([c[0].lstrip("~")] * c[1])
        return forms(
            f"mma.sync.aligned.{shape}.row.col{types} {registers}", f"{results} <- {operands}"
        )

    for shape, n in (("m16n8k8", 1), ("m16n8k16", 2)):
        for kind in ("f16", "bf16"):
            packed = f"~{kind}x2"
            yield from mma(
                shape, f".f32.{kind}.{kind}.f32", (packed, 2 * n), (packed, n), ("~f32", 4)
            )
        yield from mma(shape, ".f16.f16.f16.f16", ("~f16x2", 2 * n), ("~f16x2", n), ("~f16x2", 2))
    for shape, n in (("m16n8k4", 1), ("m16n8k8", 2)):
        yield from mma(shape, ".f32.tf32.tf32.f32", ("~f32", 2 * n), ("~f32", n), ("~f32", 4))
    yield from mma("m8n8k4", ".f64.f64.f64.f64", ("~f64", 1), ("~f64", 1), ("~f64", 2))
    for shape, a, b, c in (("m8n8k16", 1, 1, 2), ("m16n8k16", 2, 1, 4), ("m16n8k32", 4, 2, 4)):
        types = "(|.satfinite).s32.(s8|u8).(s8|u8).s32"
        yield from mma(shape, types, ("b32", a), ("b32", b), ("s32", c))


def approximations():
    """The bounds are those of the PTX manual. Outside its ranges, any error is allowed."""

    def ulps(count):
        return lambda answer, *_: count * np.spacing(abs(answer).astype(np.float32))

    def relative(power, floor=0.0):
        return lambda answer, *_: np.maximum(2.0**power * abs(answer), floor)

    def quotient(answer, a, b):
        is_tiny = (abs(b) > 0) & (abs(b) < 2.0**-126)
        return np.where(is_tiny, np.inf, ulps(2)(answer))

    def trigonometric(answer, x):
        ranges = [abs(x) <= 2 * math.pi, abs(x) <= 100 * math.pi, np.isfinite(x)]
        return np.select(ranges, [2**-20.5, 2**-14.7, np.inf], 0.0)

    def logarithm(answer, x):
        return 2.0**-22 * np.maximum(abs(answer), 1)

    yield from forms("div.approx(|.ftz).f32", BINARY, error=quotient)
    yield from forms("div.full(|.ftz).f32", BINARY, error=ulps(2))
    yield from forms("rcp.approx(|.ftz).f32", UNARY, error=ulps(1))
    yield from forms("sqrt.approx(|.ftz).f32", UNARY, error=relative(-23))
    yield from forms("rsqrt.approx(|.ftz).f32", UNARY, error=relative(-22.9))
    yield from forms("(sin|cos).approx(|.ftz).f32", UNARY, error=trigonometric)
    yield from forms("lg2.approx(|.ftz).f32", UNARY, error=logarithm)
    yield from forms("ex2.approx(|.ftz).f32", UNARY, error=ulps(2))
    yield from forms("tanh.approx.f32", UNARY, error=relative(-11))
    yield from forms("ex2.approx.(f16|f16x2)", UNARY, error=relative(-9.9, 2.0**-24))
    yield from forms("tanh.approx.(f16|f16x2)", UNARY, error=lambda *_: 2**-10.987)
    # These work on the upper 32 bits alone, which hold 20 bits of mantissa.
    yield from forms("(rcp|rsqrt).approx.ftz.f64", UNARY, error=relative(-19))
    yield from forms("rsqrt.approx.f64", UNARY, error=relative(-51))


FAMILIES = {
    family.__name__: family
    for family in (
        integer_arithmetic,
        bit_manipulation,
        video,
        comparisons,
        float_arithmetic,
        conversions,
        memory,
        warp,
        matrix,
        approximations,
    )
}
