"""Writes the statements of a random kernel and of its twin.

A kernel is free of races, and defined on a GPU. A thread is number `t` of block `b`, and `i` of the
grid; the first `m` threads of its block pass the first guard. `Scope` says what is safe where.
"""

import math
from dataclasses import replace

from .expressions import BLOCK, THREAD, WARP, Expressions, Scope
from .reals import LANES
from .text import Statement, same

WHOLE_WARPS = [(32,), (32,), (64,), (96,), (8, 4), (16, 4), (4, 4, 4)]
BROKEN_WARPS = [(1,), (7,), (20,), (33,), (48,), (75,), (5, 3), (12, 3), (3, 4, 4)]
GRIDS = [(1,), (1,), (2,), (2,), (3,), (5,), (2, 2), (1, 3), (3, 2), (2, 1, 2)]

# Each is put in where its name is used. One may use those before it.
HELPERS = {
    "select": "#define select(c, a, b) ((c) ? (a) : (b))",
    "above": "#define above(a, b) ((a) > (b))",
    "both": "#define both(a, b) ((a) && (b))",
    "either": "#define either(a, b) ((a) || (b))",
    "as_double": "#define as_double(x) double(x)",
    "square": "__device__ F square(F x) { return x * x; }",
    "squash": "__device__ F squash(F x) { return x * rsqrt(1 + x * x); }",
    "bucket": "__device__ int bucket(F x) { return int(floor(x)) & 3; }",
    "guarded": "__device__ F guarded(F x, F y) {\n"
    "  F far = y * sqrt(x) + log(x);\n  return x > F(0.2517) ? far : x * y;\n}",
    "wide": "__device__ F wide(H x) { return float(x); }",
    "narrow": "__device__ H narrow(F x) { return H(float(x)); }",
    "from_idx": "__device__ int from_idx(int l, int k, int w) { return l & -w | k & w - 1; }",
    "from_up": "__device__ int from_up(int l, int k, int w) { return l % w >= k ? l - k : l; }",
    "from_down": "__device__ int from_down(int l, int k, int w) {\n"
    "  return l % w + k < w ? l + k : l;\n}",
    "from_xor": "__device__ int from_xor(int l, int k, int w) {\n"
    "  return (l ^ k) <= (l | w - 1) ? l ^ k : l;\n}",
    "block_sum": """__device__ F block_sum(F x, int t, int warps) {
  __shared__ F parts[3];
  for (int o = 16; o; o /= 2) x += __shfl_down_sync(~0u, x, o);
  __syncthreads();
  if (t % 32 == 0) parts[t / 32] = x;
  __syncthreads();
  F sum = 0;
  for (int k = 0; k < warps; ++k) sum += parts[k];
  return sum;
}""",
}
# An operation on pairs of 16-bit numbers, on single ones, and in the twin.
NARROW_FORMS = [
    ("__hfma2({0}, {1}, {0})", "__hfma({0}, {1}, {0})", "{0} * {1} + {0}"),
    ("__hmul2({0}, {1})", "{0} * {1}", "{0} * {1}"),
    ("__hsub2({0}, {1})", "{0} - {1}", "{0} - {1}"),
    ("__hadd2(__hneg2({0}), {1})", "__hadd(-{0}, {1})", "{1} - {0}"),
    ("h2exp({0}) * {1}", "hexp({0}) * {1}", "exp({0}) * {1}"),
    ("{0} * h2sin({1})", "{0} * hsin({1})", "{0} * sin({1})"),
]


class Writer(Expressions):
    def __init__(self, seed):
        super().__init__(seed)
        self.block = self.pick(*self.pick(WHOLE_WARPS, BROKEN_WARPS))
        self.block_size = math.prod(self.block)
        self.grid = self.pick(*(g for g in GRIDS if math.prod(g) * self.block_size <= LANES))
        self.threads = math.prod(self.grid) * self.block_size
        self.uses_cub = self.chance(0.025)  # It takes seconds to compile.
        # Who must agree to return early.
        self.leaving = BLOCK if self.uses_cub else self.pick(THREAD, THREAD, WARP, BLOCK)
        self.has_whole_warps = self.leaving > THREAD and self.block_size % 32 == 0
        self.half = self.pick(*[None] * 6, "float16", "bfloat16")
        self.sources += ["h"] * bool(self.half)
        self.width = 2 if self.is_double else self.pick(2, 4)
        self.loops = 0
        self.functions, self.by_reference = {}, []
        for k in range(self.pick(0, 0, 1, 2)):
            self.add_function(f"f{k}")
        self.kinds = self.choose_kinds()
        scope = Scope(own=tuple(self.some(["yb", "tmpb", "tile", "dynamic"], 0.5) or ["tile"]))
        self.body = self.statements(scope, self.pick(1, 2))
        # Chance alone would seldom put teamwork after a return, or inside a loop.
        if self.chance(0.3):
            self.body += (self.early_return(scope), self.pick(self.phase, self.shuffle)(scope))
        if self.chance(0.2):
            self.body += (self.team_loop(scope),)
        self.body += self.statements(scope, self.pick(1, 2, 3, 4))
        if self.uses_cub:
            self.body += (self.cub(scope), self.assignment(scope))

    def choose_kinds(self):
        """A program draws on only some kinds, so that each meets the others often."""
        kinds = [self.branch, self.loop, self.loop, self.phase, self.phase, self.shuffle]
        kinds += [self.shuffle, self.early_return, self.early_return, self.store, self.store]
        kinds += [self.switch, self.stride_loop, self.atomic, self.scatter, self.warp_reduction]
        kinds += [self.block_reduction, self.vectors, self.complex, self.integer, self.through]
        return [*self.some(kinds, 0.5), self.assignment, *[self.narrow] * 2 * bool(self.half)]

    def statements(self, scope, count):
        """A kind of statement gives None where it would not be safe."""
        simple = [self.assignment, self.assignment, self.early_return, self.branch, self.loop]
        kinds = simple if scope.function else [*self.kinds, self.assignment, self.local]
        kinds += [self.jump] * 5 + [self.call_by_reference]
        found = []
        while len(found) < count:
            found += filter(None, [self.pick(*kinds)(scope)])
        return tuple(found)

    def inside(self, scope, **changes):
        scope = replace(scope, depth=scope.depth + 1, **changes)
        body = list(self.statements(scope, self.pick(0, 1, 1, 2)))
        body.insert(self.random.randint(0, len(body)), self.assignment(scope))
        return tuple(body)

    def agreement(self, scope):
        return min(scope.together, self.pick(THREAD, THREAD, THREAD, WARP, BLOCK, BLOCK))

    # Values

    def update(self, target, value):
        forms = ["{0} = # * {0} + {1}", "{0} += # * {1}", "{0} -= {1}", "{0} = squash({0}) * {1}"]
        forms += ["{0} *= F(1) + F(0.4) * sin$({1})", "{0} = sin$({0} + {1})", "{0} = {1}"]
        return self.spell(self.pick(*forms)).format(target, value)

    def assignment(self, scope):
        return same(self.update(self.variable(), self.value(scope)))

    def local(self, scope):
        if "p" in self.sources and self.chance(0.5):
            return same(f"p = {self.pointer(scope)}")
        if "l" in self.sources:
            at = self.pick("(t & 3)", f"({self.index(scope)} & 3)")
            return same(self.update(f"l[{at}]", self.value(scope)))
        return None

    def add_function(self, name):
        style = self.pick("value", "value", "reference")
        scope = Scope(together=THREAD, depth=1, function=style)
        body, result = self.statements(scope, self.pick(1, 2)), self.value(scope, 1)
        template, number = self.pick(("", "F"), ("template <class T> ", "T"))
        head = f"{template}__device__ {self.pick('', '__noinline__ ')}"
        rest = f"{number} v1, int i, const F* p) {{\n  F v2 = v0 - v1;\n  @0\n"
        if style == "value":
            cuda = f"{head}{number} {name}({number} v0, {rest}  return {result};\n}}"
        else:
            cuda = f"{head}void {name}({number}& v0, {rest}  v0 = {result};\n}}"
        twin = f"define({name!r}, '''\nv2 = v0 - v1\n@0\ngive(True, {result})\n''')"
        self.functions[name] = Statement(cuda, twin, (body,))
        (self.callable if style == "value" else self.by_reference).append(name)

    def call_by_reference(self, scope):
        if not self.by_reference:
            return None
        v = self.variable()
        call = self.call(scope, self.pick(*self.by_reference), v, self.value(scope, 1))
        return Statement(f"{call};", f"{v} = {call}")

    # Control

    def branch(self, scope):
        if scope.depth > 2:
            return None
        together = self.agreement(scope)
        holds, sides = self.condition(scope, together), [self.inside(scope, together=together)]
        cuda = f"if ({holds}) {{\n  @0\n}}"
        twin = f"for side in switch({holds}):\n  if side:\n    @0"
        if self.chance(0.5):
            sides.append(self.inside(scope, together=together))
            cuda, twin = f"{cuda} else {{\n  @1\n}}", f"{twin}\n  else:\n    @1"
        return Statement(cuda, twin, tuple(sides), is_wrapper=True)

    def switch(self, scope):
        if scope.depth > 1:
            return None
        count = self.pick(3, 4, 6)
        key = f"{self.index(scope)} % {count}"
        cuda, twin, arrivals = f"switch ({key}) {{", f"for case in switch({key}):", []
        for k in range(count):
            arrivals.append(k)
            cuda += f"\n  {f'case {k}' if k < count - 1 else 'default'}:\n    @{k}"
            twin += f"\n  if case in {arrivals}:\n    @{k}"
            if self.chance(0.75):
                cuda, arrivals = f"{cuda}\n    break;", []
        inner = replace(scope, together=THREAD, jumps=None, depth=3)
        bodies = tuple(self.statements(inner, 1) for _ in range(count))
        return Statement(f"{cuda}\n}}", twin, bodies, is_wrapper=True)

    def counted(self, scope, together, start, holds, step, last=""):
        """A `for` loop, whose counter is `@` in the texts. `last` is a statement in its body."""
        self.loops += 1
        k = f"k{self.loops}"
        holds, step, last = (text.replace("@", k) for text in (holds, step, last))
        counters = (*scope.counters, (k, together))
        body = self.inside(scope, together=together, jumps=together, counters=counters)
        pragma = self.pick("", "", "#pragma unroll 1\n", "#pragma unroll 2\n")
        cuda = f"{pragma}for (int {k} = {start}; {holds}; {k} = {step}) {{\n  @0\n"
        cuda += f"  {last};\n}}" if last else "}"
        twin = f"{k} = {start}\nfor _ in loop():\n  stop_unless({holds})\n  @0\n  {last}\n"
        return Statement(cuda, f"{twin}  rejoin()\n  {k} = {step}", (body,))

    def loop(self, scope):
        if scope.depth > 2 or len(scope.counters) > (0 if scope.function else 1):
            return None
        together = self.agreement(scope)
        ends = ["3", f"{self.index(scope, together)} % 4"]
        if not scope.function:
            ends += ["steps", "steps", "traced_steps", f"index[{self.index(scope, together)}] % 5"]
        end = self.pick(*ends)
        if together == THREAD and self.chance(0.3):
            return self.open_loop(scope)
        if "bucket" in end or self.chance(0.25):
            return self.counted(scope, together, end, "@ > 0", self.pick("@ - 1", "@ >> 1"))
        return self.counted(scope, together, self.pick(0, 0, 1), f"@ < {end}", "@ + 1")

    def team_loop(self, scope):
        usual, self.kinds = self.kinds, [self.phase, self.shuffle, self.early_return] * 3
        end = self.pick("steps + 1", "traced_steps", "index[b] % 4")
        loop = self.counted(scope, BLOCK, 0, f"@ < {end}", "@ + 1")
        self.kinds = usual
        return loop

    def open_loop(self, scope):
        """A loop that ends when a float has grown enough, so that no integer bounds it."""
        self.loops += 1
        u = f"u{self.loops}"
        scope = replace(scope, together=THREAD, jumps=THREAD, counters=(*scope.counters, ("1", 0)))
        grow = f"{u} += F(0.45) + square(squash({self.value(scope, 1)}))"
        holds, v = f"above({self.constant(1, 1.7)}, {u})", self.variable()
        if self.chance(0.5):
            cuda = f"while ({holds}) {{\n    {grow};\n    @0\n  }}"
            twin = f"  stop_unless({holds})\n  {grow}\n  @0\n  rejoin()"
        else:
            cuda = f"do {{\n    {grow};\n    @0\n  }} while ({holds});"
            twin = f"  {grow}\n  @0\n  rejoin()\n  stop_unless({holds})"
        start, end = f"{u} = squash({v})", f"{v} += F(0.3) * {u}"
        return Statement(
            f"{{\n  F {start};\n  {cuda}\n  {end};\n}}",
            f"{start}\nfor _ in loop():\n{twin}\n{end}",
            (self.inside(scope),),
        )

    def stride_loop(self, scope):
        if scope.counters or scope.depth > 1:
            return None
        last = self.update("strided[@]", f"x[@] * {self.value(scope, 1)}")
        return self.counted(scope, THREAD, "i", "@ < length", "@ + threads", last)

    def jump(self, scope):
        if scope.jumps is None or scope.together < scope.jumps:
            return None
        holds = self.condition(scope, scope.jumps, is_rare=self.chance(0.5))
        cuda, twin = self.pick(("break", "stop"), ("continue", "skip"))
        return Statement(f"if ({holds}) {cuda};", f"{twin}({holds})")

    def early_return(self, scope):
        if scope.function:
            holds = self.condition(scope)
            value = self.value(scope, 1) if scope.function == "value" else ""
            return Statement(f"if ({holds}) return {value};", f"give({holds}, {value or 'v0'})")
        if scope.together < self.leaving:
            return None
        holds = self.condition(scope, self.leaving, is_rare=True)
        if self.chance(0.5):
            return Statement(f"if ({holds}) return;", f"leave({holds})")
        store = f"out[i] = {self.value(scope)}"
        twin = f"for side in switch({holds}):\n  if side:\n    {store}\n    leave(True)"
        return Statement(f"if ({holds}) {{\n  {store};\n  return;\n}}", twin)

    # Memory

    def store(self, scope):
        if not scope.own:
            return None
        return same(self.update(f"{self.pick(*scope.own)}[t]", self.value(scope)))

    def through(self, scope):
        """A store through a pointer that may lead to global, shared or local memory."""
        places = [f"{name} + t" for name in scope.own] + ["l + 1"] * ("l" in self.sources)
        if len(places) < 2:
            return None
        first, second = self.random.sample(places, 2)
        start = f"target = select({self.condition(scope)}, {first}, {second})"
        store = self.update("target[0]", self.value(scope))
        return Statement(f"{{\n  F* {start};\n  {store};\n}}", f"{start}\n{store}")

    def atomic(self, scope):
        at = self.index(scope)
        place = self.pick(f"total + {at}", *(f"{name} + {at} % m" for name in scope.addable * 8))
        return same(f"atomicAdd({place}, F(0.2) * {self.value(scope)})")

    def scatter(self, scope):
        return same(f"scattered[order[i]] = {self.value(scope)}")

    def integer(self, scope):
        return same(f"marks[i] = F({self.index(scope)} % 9 + {self.condition(scope)})")

    def phase(self, scope):
        """Between two barriers, an array of the block is used in some other way."""
        if scope.together < BLOCK or not scope.own or scope.depth > 2:
            return None
        name = self.pick(*scope.own)
        before = (same(self.update(f"{name}[t]", self.value(scope, 1))),) * self.chance(0.7)
        inner = replace(scope, own=tuple(x for x in scope.own if x != name), jumps=None)
        use = self.pick("read", "read", "read", "add", "add", "move", "agree")
        if use == "read":
            inner = replace(inner, readable=(*inner.readable, name))
            neighbour = f"{name}[(t + {self.index(inner)}) % m]"
            body = (*self.inside(inner), same(self.update(self.variable(), neighbour)))
        elif use == "add":
            inner = replace(inner, addable=(*inner.addable, name))
            body = (self.atomic(inner), *self.inside(inner))
        elif use == "move":
            at = self.pick("m - 1 - t", f"(t + {self.index(inner, BLOCK)}) % m")
            body = (same(self.update(f"{name}[{at}]", self.value(inner))),)
        else:  # All store one value to one place.
            body = (same(f"{name}[0] = sin(w[{self.index(inner, BLOCK)}])"),)
        after = (same(self.update(self.variable(), f"{name}[t]")),) * (use != "read")
        cuda = "@0\n__syncthreads();\n@1\n__syncthreads();\n@2"
        return Statement(cuda, "@0\n@1\n@2", (before, body, after))

    # Teamwork

    def shuffle(self, scope):
        if scope.together < WARP:
            return None
        mode, width = self.pick("idx", "up", "down", "xor"), self.pick(32, 32, 32, 16, 8, 4, 2, 1)
        step = self.pick(1, 2, 3, 5, 16, f"({self.index(scope, WARP)} & 31)")
        if mode == "idx" and self.chance(0.6):
            step = self.index(scope)
        name = "__shfl_sync" if mode == "idx" else f"__shfl_{mode}_sync"
        value, use = self.value(scope, 1), self.update(self.variable(), "got")
        source = f"from_{mode}(t & 31, {step}, {width})"
        if self.has_whole_warps and self.chance(0.7):
            cuda = f"{{\n  F got = {name}(~0u, {value}, {step}, {width});\n  {use};\n}}"
            return Statement(cuda, f"got = shuffle({value}, {source})\n{use}")
        # What comes from a lane that takes no part is undefined, and must not be used.
        joins, is_there = self.pick("(t >= 0)", self.condition(scope)), f"team >> {source} & 1"
        cuda = f"""{{
  unsigned team = __ballot_sync(~0u, {joins});
  if (team >> (t & 31) & 1) {{
    F got = {name}(team, {value}, {step}, {width});
    if ({is_there}) {use};
  }}
}}"""
        twin = f"""team = ballot({joins})
for side in switch(team >> (t & 31) & 1):
  if side:
    got = shuffle({value}, {source})
    for side in switch({is_there}):
      if side: {use}"""
        return Statement(cuda, twin)

    def warp_reduction(self, scope):
        if scope.together < WARP or not self.has_whole_warps:
            return None
        mode, join = self.pick(
            *((mode, "got + {}") for mode in ("xor", "down", "up")), ("xor", "fmax(got, {})")
        )
        # The slope in `t` keeps a maximum clear of ties.
        start = f"got = F(0.1) * squash({self.value(scope, 1)}) + F(0.0171) * F(t & 31)"
        use, first = self.update(self.variable(), "sin(got)"), self.pick(16, 16, 4)
        cuda = join.format(f"__shfl_{mode}_sync(~0u, got, o)")
        twin = join.format(f"shuffle(got, from_{mode}(t & 31, {{}}, 32))")
        steps = "\n".join(f"got = {twin.format(o)}" for o in (16, 8, 4, 2, 1) if o <= first)
        return Statement(
            f"{{\n  F {start};\n  for (int o = {first}; o; o /= 2) got = {cuda};\n  {use};\n}}",
            f"{start}\n{steps}\n{use}",
        )

    def block_reduction(self, scope):
        if scope.together < BLOCK or self.leaving < BLOCK or not self.has_whole_warps:
            return None
        use, value = self.update(self.variable(), "(F(0.05) * @)"), self.value(scope, 1)
        cuda = use.replace("@", f"block_sum({value}, t, {self.block_size // 32})")
        return Statement(f"{cuda};", use.replace("@", f"block_sum({value})"))

    def cub(self, scope):
        x, y, z = (*self.block, 1, 1)[:3]
        value, use = f"F(0.1) * {self.value(scope, 1)}", self.update(self.variable(), "got")
        if self.chance(0.5):
            how = self.pick("RAKING", "WARP_REDUCTIONS")
            kind = f"BlockReduce<F, {x}, cub::BLOCK_REDUCE_{how}, {y}, {z}>"
            cuda = f"got = Team(room).Sum(got);\n  if (t == 0) {use};"
            twin = f"got = block_sum(got)\nfor side in switch(t == 0):\n  if side: {use}"
        else:
            how = self.pick("RAKING", "WARP_SCANS")
            kind = f"BlockScan<F, {x}, cub::BLOCK_SCAN_{how}, {y}, {z}>"
            method, less = self.pick(("InclusiveSum", ""), ("ExclusiveSum", " - got"))
            cuda = f"Team(room).{method}(got, got);\n  {use};"
            twin = f"got = block_scan(got){less}\n{use}"
        start = f"using Team = cub::{kind};\n  __shared__ Team::TempStorage room;"
        return Statement(
            f"{{\n  {start}\n  F got = {value};\n  {cuda}\n}}", f"got = {value}\n{twin}"
        )

    # Types

    def vectors(self, scope):
        n, at = self.width, self.index(scope)
        load, place = self.pick(
            (f"vectors[{at}]", f"vectors + {n} * {at}"),
            (f"((const V*)w)[{at} % {LANES // n}]", f"w + {n} * ({at} % {LANES // n})"),
        )
        lanes = [f"q.{lane}" for lane in "xyzw"[:n]]
        use = self.update(self.variable(), f"({' * '.join(self.random.sample(lanes, 2))})")
        if self.chance(0.7):  # Otherwise it is a copy, whose PTX shows no float.
            lanes = [self.pick(*lanes, f"q.x * {self.variable()}") for _ in lanes]
        stores = "".join(f"\nvectors_out[{n} * i + {k}] = {x}" for k, x in enumerate(lanes))
        return Statement(
            f"{{\n  V q = {load};\n  {use};\n  vectors_out[i] = {{{', '.join(lanes)}}};\n}}",
            f"q = vector({place}, {n})\n{use}{stores}",
        )

    def complex(self, scope):
        at, f = self.index(scope), "" if self.is_double else "f"
        conjugate, sign = self.pick(("", ""), (f"cuConj{f}", "-"))
        use = self.update(self.variable(), f"squash(q.{self.pick('x', 'y')})")
        product = f"cuCmul{f}({conjugate}(z[{at}]), C{{v0, sin(v1)}})"
        return Statement(
            f"{{\n  C q = z_out[i] = {product};\n  {use};\n}}",
            f"q = vector(z + 2 * {at}, 2)\n"
            f"z_out[2 * i] = q.x * v0 - {sign}q.y * sin(v1)\n"
            f"z_out[2 * i + 1] = q.x * sin(v1) + {sign}q.y * v0\n"
            f"q = vector(z_out + 2 * i, 2)\n{use}",
        )

    def narrow(self, scope):
        """Results of 16 bits only leave the kernel: their rounding would blur its branches."""
        at, v = self.index(scope), [f"narrow(squash({self.value(scope, 1)}))" for _ in range(2)]
        copies = [("{0}",) * 3, ("{1}",) * 3]
        pair, single, twin = self.pick(*self.pick(NARROW_FORMS, copies))
        note = "" if len(twin) == 3 else "  // in 16 bits"
        if self.chance(0.4):
            cuda, twin = (form.format(v[0], f"h[{at}]") for form in (single, twin))
            return Statement(f"h_out[i] = {cuda};{note}", f"h_out[i] = {twin}")
        swap = self.pick("", "__lowhigh2highlow")
        cuda = pair.format(f"H2({v[0]}, {v[1]})", f"{swap}(q)")
        lanes = [twin.format(x, f"q.{k}") for x, k in zip(v, "yx" if swap else "xy", strict=True)]
        use = self.update(self.variable(), f"wide(q.{self.pick('x', 'y')})")
        return Statement(
            f"{{\n  H2 q = pairs[{at}];\n  pairs_out[i] = {cuda};{note}\n  {use};\n}}",
            f"q = vector(pairs + 2 * {at}, 2)\n"
            f"pairs_out[2 * i] = {lanes[0]}\npairs_out[2 * i + 1] = {lanes[1]}\n{use}",
        )
