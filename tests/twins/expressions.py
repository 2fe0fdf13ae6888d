"""Random expressions, which read the same in C++ and in a twin, and are finite for any values."""

import random
from dataclasses import dataclass

from .reals import LANES

# Who is sure to act alike: a lone thread, the lanes of a warp, or the threads of a block.
THREAD, WARP, BLOCK = range(3)

# `$` is the `f` of a float function, and `#` a new constant, which keeps two sides of a kink apart.
UNARY = """
sin$({}); cos$({}); tan$(squash({})); asin$(F(0.8) * squash({})); acos$(F(0.8) * sin$({}))
atan$({}); sinh$(squash({})); cosh$(squash({})); asinh$({}); exp$(-square({})); exp2$(squash({}))
exp10$(F(0.3) * sin$({})); expm1$(squash({})); log$(F(1.2) + square({})); log1p$(square({}))
log2$(F(1.5) + sin$({})); log10$(F(0.5) + square({})); sqrt$(F(0.5) + square({})); erf$({})
rsqrt$(F(0.7) + square({})); cbrt$(F(0.6) + square({})); erfc$({}); normcdf$({}); (-{})
lgamma$(F(2.5) + squash({})); sinpi$(F(0.3) * {}); cospi$(F(0.2) * {}); fabs$({} + #); squash({})
floor$({} + #); fmax$({}, #); square(squash({})); F(sin(as_double({})))
"""
BINARY = """
({} + {}); ({} - {}); ({} * {}); ({} * {}); (# * {} + # * {}); ({} * sin$({})); squash({} * {})
({} / (F(1.1) + square({}))); fma$({}, {}, #); fmax$({}, {} + #); fmin$({} + #, {})
hypot$({}, F(1.5) + sin$({})); atan2$({}, F(0.8) + square({})); fdim$({}, {} + #)
pow$(F(1.5) + sin$({}), squash({})); copysign$({} + #, {} + #); guarded({}, squash({}))
"""
UNARY_INTRINSICS = """
__expf(squash({})); __logf(F(1.3) + square({})); __sinf(squash({})); __cosf(squash({}))
__tanf(squash({})); __exp10f(F(0.3) * squash({})); __log2f(F(2) + square({})); __saturatef({} + #)
__frcp_rn(F(1) + square({})); __fsqrt_rn(F(1) + square({}))
"""
BINARY_INTRINSICS = """
__fdividef({}, F(1.2) + square({})); __powf(F(1.5) + squash({}), squash({}))
__fmul_rn({}, squash({})); __fadd_rz({}, {})
"""


def _forms(*tables):
    return [form for table in tables for form in table.strip().replace("\n", "; ").split("; ")]


@dataclass(frozen=True)
class Scope:
    """What the code at some place may do, and stay free of races."""

    together: int = BLOCK
    depth: int = 0
    counters: tuple = ()  # Pairs of a loop's counter and who agrees on it.
    jumps: int | None = None  # Who must agree on a `break`, where one is allowed.
    own: tuple = ()  # Arrays of the block, in which a thread has element `t` to itself.
    readable: tuple = ()  # Those that nobody writes here.
    addable: tuple = ()  # Those that only atomics touch here.
    function: str | None = None  # In a device function, "value" or "reference".


class Expressions:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.is_double = self.chance(0.25)
        self.fast_math = self.chance(0.25)
        self.unary, self.binary = _forms(UNARY), _forms(BINARY)
        if not self.is_double:
            self.unary += _forms(UNARY_INTRINSICS)
            self.binary += _forms(BINARY_INTRINSICS)
        if not self.fast_math:  # There, tanhf has only 11 good bits.
            self.unary += ["tanh$({})"] * 2
        self.sources = ["x", "w", *self.some(["a", "table", "l", "p", "args.data", "points"], 0.3)]
        self.callable = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, share):
        return self.random.random() < share

    def some(self, choices, share):
        return [choice for choice in choices if self.chance(share)]

    def constant(self, low=-0.9, high=0.9):
        return f"F({self.random.uniform(low, high):.4f})"

    def variable(self):
        return self.pick("v0", "v1", "v2")

    def index(self, scope, together=THREAD):
        """An integer in [0, LANES) that is the same for all who are `together`."""
        counters = [name for name, level in scope.counters if level >= together]
        forms = [str(self.random.randrange(8)), *counters * 2]
        if scope.function:
            forms += ["i"]
        else:
            forms += ["b", *(f"((b * steps + {k}) % size)" for k in counters)]
            forms += ["(t >> 5)"] * 2 * (together <= WARP)
        if together == THREAD:
            forms += ["i", "i", "(i >> 1)", f"({LANES - 1} - i)"]
            forms += [f"(({self.pick(1, 2, 3, 5)} * i + {self.pick(1, 2, 7)}) % {LANES})"]
            forms += [f"bucket({self.variable()} + {self.constant()})"]
            forms += [f"((i + {k}) % {LANES})" for k in counters] * 2
            forms += [] if scope.function else ["t", "index[i]", "index[i]", "order[i]"]
        return self.pick(*forms)

    def condition(self, scope, together=THREAD, is_rare=False):
        modulus = self.pick(4, 5, 7) if is_rare else self.pick(2, 3)
        by_index = f"(({self.index(scope, together)} + {self.pick(0, 1, 2)}) % {modulus} == 1)"
        if self.chance(0.35):
            return by_index
        left = self.value(scope, 1) if together == THREAD else f"x[{self.index(scope, together)}]"
        by_data = f"above({left}, {self.constant(0.7, 1.2) if is_rare else self.constant()})"
        return self.pick(*[by_data] * 3, f"{self.pick('both', 'either')}({by_index}, {by_data})")

    def pointer(self, scope):
        """A pointer to LANES elements that nobody writes."""
        names = [name for name in ("x", "w", "p", "args.data") if name in self.sources]
        if self.chance(0.1):
            return f"select({self.condition(scope)}, {self.pick(*names)}, {self.pick(*names)})"
        return self.pick(*names)

    def load(self, scope):
        at = self.index(scope)
        if scope.function:
            return f"p[{at} & 3]"
        if scope.readable and self.chance(0.6):
            return f"{self.pick(*scope.readable)}[{self.pick(at, '(t + 1)', '(m - 1 - t)')} % m]"
        if scope.own and self.chance(0.25):
            return f"{self.pick(*scope.own)}[t]"
        special = {
            "a": "a",
            "table": f"table[{at} & 7]",
            "l": f"l[{at} & 3]",
            "h": f"wide(h[{at}])",
            "points": f"points[{at}].{self.pick(*'uvw')}",
        }
        return special.get(self.pick(*self.sources)) or f"{self.pointer(scope)}[{at}]"

    def value(self, scope, depth=None):
        depth = self.pick(1, 1, 2) if depth is None else depth
        if depth == 0 or self.chance(0.15):
            return self.variable() if self.chance(0.55) else self.load(scope)
        first, second = self.value(scope, depth - 1), self.value(scope, depth - 1)
        if self.callable and self.chance(0.2):
            return self.call(scope, self.pick(*self.callable), first, second)
        if self.chance(0.08):
            return f"select({self.condition(scope)}, {first}, {second})"
        return self.spell(self.pick(*self.pick(self.unary, self.binary))).format(first, second)

    def call(self, scope, name, first, second):
        arrays = ["p"] if scope.function else ["x", "w + 3", *["l"] * 2 * ("l" in self.sources)]
        return f"{name}({first}, {second}, {self.index(scope)}, {self.pick(*arrays)})"

    def spell(self, form):
        form = form.replace("$", "" if self.is_double else self.pick("f", "f", ""))
        while "#" in form:
            form = form.replace("#", self.constant(), 1)
        return form
