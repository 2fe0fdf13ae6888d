"""Random JAX programs around launches, elementwise functions and FFTs, with NumPy as the judge.

A program is Python text, which runs once with the names of `IN_JAX` and once with those of
`IN_NUMPY`. All values are whole numbers below 251, so the two must agree exactly.
scripts/fuzz.py runs many programs.
"""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk

MODULUS = 251
ROWS = 4
# XLA fuses slices of whole multiples of 256 bytes. Elementwise functions load 16 bytes at a time
# from 2**16 elements on, and rows of 18 need padding under vmap.
LENGTHS = [64] * 10 + [128, 128, 20, 20, 18, 18, 2**16]

WRAP = "__device__ float wrap(float v) { return (int(v) % 251 + 251) % 251; }"
# Each kernel writes all of one buffer before it reads another, so any overlap changes its result.
cu = jk.Module(
    WRAP
    + r"""
#define EACH(i, n) for (int i = threadIdx.x; i < (n); i += blockDim.x)
__global__ void reverse(const float* x, float a, float* y, int n) {
  EACH(i, n) y[i] = a;
  __syncthreads();
  EACH(i, n) y[i] = wrap(y[i] + x[n - 1 - i]);
}
__global__ void absorb(const float* x, float* y, int n) {
  EACH(i, n) y[i] = 3 * y[i] + 1;
  __syncthreads();
  EACH(i, n) y[i] = wrap(y[i] + x[n - 1 - i]);
}
__global__ void couple(float* y, float* z, int n) {
  EACH(i, n) y[i] = wrap(2 * y[i] + i % 7);
  __syncthreads();
  EACH(i, n) z[i] = wrap(z[i] + y[n - 1 - i]);
}
// It reports a bad pointer and does not load through it, which would end the context.
__global__ void wide(const float* x, float* y, int n) {
  if (((size_t)x | (size_t)y) % 16) {
    EACH(i, n) y[i] = -1;
    return;
  }
  EACH(i, n / 4) {
    float4 v = ((const float4*)x)[i];
    ((float4*)y)[i] = {v.y, v.z, v.w, v.x};
  }
  EACH(i, n % 4) y[n - 1 - i] = x[n - 1 - i];
}
"""
)
functions = jk.Module(
    WRAP
    + r"""
__device__ float triple(float x) { return wrap(3 * x + 2); }
__device__ float backwards(size_t i, const float* x, int n) { return x[n - 1 - i]; }
__device__ void gather(size_t i, float2 v, bool adds, float* y) {
  y[i] = wrap((adds ? y[i] : 0) + rintf(v.x + 2 * v.y));
}
"""
)


def _launch(name, like, *args):
    return cu[name](1, 64 if like.size < 2**16 else 1024)(*args, like.size)


def _spectrum(x, start=None):
    """Transforms of length 4, whose factors are 1, i, -1 and -i, so that nothing is rounded."""
    load = jk.fft.Load(functions.backwards, x, x.size, shape=(x.size // 4, 4))
    y = jk.out(x) if start is None else jk.out(x, fill=start)
    return jk.fft.fft(load, store=jk.fft.Store(functions.gather, start is not None, y))


def _recomputed(function, x):
    """`function(x)` as a gradient, for which `jax.checkpoint` calls it in the backward pass."""
    weighted = jax.checkpoint(lambda w, x: (w * function(x)).sum())
    return jax.grad(weighted)(jnp.ones_like(x), x)


IN_JAX = {
    "reverse": lambda x, a: _launch("reverse", x, x, a, jk.out(x)),
    "absorb": lambda x, y: _launch("absorb", x, x, jk.inout(y)),
    "absorb_into_fill": lambda x, fill: _launch("absorb", x, x, jk.out(x, fill=fill)),
    "couple": lambda y, z: _launch("couple", y, jk.inout(y), jk.inout(z)),
    "couple_fills": lambda y, a, b: _launch("couple", y, jk.out(y, fill=a), jk.out(y, fill=b)),
    "couple_scratch": lambda fill, z: _launch("couple", z, jk.scratch(z, fill=fill), jk.inout(z)),
    "wide": lambda x: _launch("wide", x, x, jk.out(x)),
    "triple": lambda x: _triple()(x),
    "spectrum": _spectrum,
    "set_at": lambda x, at, value: x.at[at].set(value),
    "window": lax.dynamic_slice_in_dim,
    "set_window": functools.partial(lax.dynamic_update_slice_in_dim, axis=0),
    "concatenate": jnp.concatenate,
    "stack": jnp.stack,
    "scan": lax.scan,
    "lax_map": lax.map,
    "while_loop": lax.while_loop,
    "cond": lax.cond,
    "vmap": jax.vmap,
    "recomputed": _recomputed,
    "new_ref": jax.new_ref,
}


@functools.cache
def _triple():
    return jk.elementwise(functions.triple)


def _backwards(x):
    return x.ravel()[::-1].reshape(x.shape)


def _absorb(x, y):
    return (3 * y + 1 + _backwards(x)) % MODULUS


def _couple(y, z):
    y = (2 * y + np.arange(y.size).reshape(y.shape) % 7) % MODULUS
    return y, (z + _backwards(y)) % MODULUS


def _wide(x):
    whole, rest = np.split(x.ravel(), [x.size // 4 * 4])
    return np.append(np.roll(whole.reshape(-1, 4), -1, 1), rest).reshape(x.shape)


def _spectrum_in_numpy(x, start=0):
    v = np.fft.fft(_backwards(x).reshape(-1, 4)).reshape(x.shape)
    return (start + np.rint(v.real + 2 * v.imag).astype(int)) % MODULUS


def _set_at(x, at, value):
    x = x.copy()
    x[at] = value
    return x


def _scan(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


def _while_loop(goes_on, body, state):
    while goes_on(state):
        state = body(state)
    return state


def _map(function, xs):
    return np.stack([function(x) for x in xs])


class _Ref:
    def __init__(self, value):
        self.value = value

    def __getitem__(self, at):
        return self.value[at]

    def __setitem__(self, at, value):
        self.value = _set_at(self.value, at, value)


IN_NUMPY = {
    "reverse": lambda x, a: (a + _backwards(x)) % MODULUS,
    "absorb": _absorb,
    "absorb_into_fill": _absorb,
    "couple": _couple,
    "couple_fills": lambda y, a, b: _couple(np.full(y.shape, a), b),
    "couple_scratch": lambda fill, z: _couple(np.full(z.shape, fill), z)[1],
    "wide": _wide,
    "triple": lambda x: (3 * x + 2) % MODULUS,
    "spectrum": _spectrum_in_numpy,
    "set_at": _set_at,
    "window": lambda x, start, size: x[start : start + size],
    "set_window": lambda x, value, start: _set_at(x, slice(start, start + len(value)), value),
    "concatenate": np.concatenate,
    "stack": np.stack,
    "scan": _scan,
    "lax_map": _map,
    "while_loop": _while_loop,
    "cond": lambda holds, first, second, x: first(x) if holds else second(x),
    "vmap": lambda function, axis=0: lambda xs: _map(function, np.moveaxis(xs, axis, 0)),
    "recomputed": lambda function, x: function(x),
    "new_ref": _Ref,
}


@dataclass
class _Scope:
    """The names in reach. A table has `ROWS` rows, and an index is that of one of them."""

    rows: list
    tables: list
    indices: list
    refs: list = field(default_factory=list)
    depth: int = 0
    is_pure: bool = False  # Under vmap and checkpoint, which do not let every Ref be written.

    def inner(self, rows=(), tables=(), indices=(), is_pure=False):
        is_pure |= self.is_pure
        names = [*self.rows, *rows], [*self.tables, *tables], [*self.indices, *indices]
        return _Scope(*names, [] if is_pure else [*self.refs], self.depth + 1, is_pure)


class _Writer:
    """Writes one program. Expressions are returned as text, and statements go to `lines`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.n = self.pick(*LENGTHS)
        # cuFFT takes long to link a plan, so few programs have one.
        self.has_ffts = self.n in (64, 20) and self.random.random() < 0.1
        self.lines, self.numbers = [], itertools.count()

    def pick(self, *choices):
        return self.random.choice(choices)

    def recent(self, names):
        """Mostly the newest, so that values flow on and little is dead code."""
        return self.pick(names[-1], names[-1], self.pick(*names))

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def emit(self, scope, line):
        self.lines.append("    " * (scope.depth + 1) + line)

    def assign(self, scope, names, expression):
        name = self.name("row" if names is scope.rows else "table")
        self.emit(scope, f"{name} = {expression}")
        names.append(name)

    def index(self, scope):
        return self.pick(self.recent(scope.indices), self.random.randrange(ROWS))

    def offset(self, scope):
        """The start of a row's worth of a flattened table: aligned or not, static or not."""
        return self.pick(1, 2, self.n + 3, 4, f"{self.recent(scope.indices)} + 1")

    def row(self, scope):
        row, table, n = self.recent(scope.rows), self.recent(scope.tables), self.n
        return self.pick(
            *[row] * 4,
            *[f"{self.recent([table, *scope.refs])}[{self.index(scope)}]"] * 3,
            *[f"window({table}.ravel(), {self.offset(scope)}, {n})"] * 2,
            f"{table}.reshape({n}, {ROWS}).T[{self.index(scope)}]",
            f"concatenate([{row}[3:], {self.recent(scope.rows)}[:3]])",
        )

    def call(self, x, other):
        """A launch, an elementwise function or an FFT that gives an array like `x` and `other`."""
        y, fill = self.pick(x, other, other), self.pick(0, 0, 7)
        if self.has_ffts and self.random.random() < 0.4:
            return f"spectrum({x}{self.pick('', f', {y}', f', {fill}')})"
        return self.pick(
            *[f"reverse({x}, {fill})"] * 2,
            f"reverse({x}, {other}.ravel()[1])",
            *[f"absorb({x}, {y})"] * 2,
            f"absorb_into_fill({x}, {self.pick(fill, fill, y)})",
            f"couple({x}, {y})[{self.pick(0, 1)}]",
            f"absorb({x}, couple_fills({x}, {fill}, {self.pick(0, 7)})[1])",
            f"couple_scratch({fill}, {x})",
            *[f"wide({x})"] * 2,
            f"triple({x})",
        )

    def called_row(self, scope):
        return self.call(self.row(scope), self.row(scope))

    def add_row(self, scope):
        self.assign(scope, scope.rows, self.called_row(scope))

    def add_pair(self, scope):
        x, names = self.row(scope), [self.name("row"), self.name("row")]
        self.emit(scope, f"{', '.join(names)} = couple({x}, {self.pick(x, self.row(scope))})")
        scope.rows += names

    def add_update(self, scope):
        table, at, row = self.recent(scope.tables), self.index(scope), self.called_row(scope)
        update = self.pick(
            f"set_at({table}, {at}, {self.call(f'{table}[{at}]', self.row(scope))})",
            f"set_at({table}, {at}, {row})",
            f"set_window({table}, {row}[None], {at})",
            f"set_window({table}.ravel(), {row}, {self.offset(scope)}).reshape({ROWS}, -1)",
        )
        self.assign(scope, scope.tables, update)

    def add_table(self, scope):
        table, other = self.recent(scope.tables), self.recent(scope.tables)
        made = self.pick(
            self.call(table, other),
            self.call(f"{table}.T", f"{other}.T") + ".T",
            f"concatenate([{self.call(f'{table}[2:]', f'{other}[1:3]')}, {other}[:2]])",
            f"stack([{self.called_row(scope)}, {self.row(scope)}] * {ROWS // 2})",
        )
        self.assign(scope, scope.tables, made)

    def add_write(self, scope):
        if scope.is_pure:
            return self.add_update(scope)
        if not scope.refs:
            scope.refs.append(self.name("ref"))
            self.emit(scope, f"{scope.refs[0]} = new_ref({self.recent(scope.tables)})")
        place = f"{scope.refs[0]}[{self.index(scope)}]"
        self.emit(scope, f"{place} = {self.call(place, self.row(scope))}")
        self.assign(scope, scope.tables, f"{scope.refs[0]}[...]")

    @contextlib.contextmanager
    def function(self, scope, inner, *parameters):
        """Gives the function's name. The block writes its last statements."""
        name = self.name("f")
        self.emit(scope, f"def {name}({', '.join(parameters)}):")
        self.statements(inner, self.pick(0, 0, 1))
        yield name

    def row_function(self, scope, is_pure=False):
        x = self.name("row")
        inner = scope.inner([x], is_pure=is_pure)
        with self.function(scope, inner, x) as name:
            self.emit(inner, f"return {self.call(inner.rows[-1], self.row(inner))}")
        return name

    def add_scan(self, scope):
        carry, x, last, stacked = map(self.name, ("row", "row", "row", "table"))
        inner = scope.inner([carry, x])
        with self.function(scope, inner, carry, x) as body:
            y = self.call(inner.rows[-1], carry)
            self.emit(inner, f"return {self.pick(carry, x, y, self.called_row(inner))}, {y}")
        start, xs = self.row(scope), self.recent(scope.tables)
        self.emit(scope, f"{last}, {stacked} = scan({body}, {start}, {xs})")
        scope.rows.append(last)
        scope.tables.append(stacked)

    def add_map(self, scope):
        mapped = f"lax_map({self.row_function(scope)}, {self.recent(scope.tables)})"
        self.assign(scope, scope.tables, mapped)

    def add_vmap(self, scope):
        function, table = self.row_function(scope, is_pure=True), self.recent(scope.tables)
        nested = f"{table}.reshape(2, {ROWS // 2}, -1)"
        mapped = self.pick(
            f"vmap({function})({table})",
            f"vmap({function}, 1)({table}.reshape(-1, {ROWS}))",
            f"vmap(vmap({function}), {self.pick(0, 1)})({nested}).reshape({ROWS}, -1)",
            f"lax_map(vmap({function}), {nested}).reshape({ROWS}, -1)",
        )
        self.assign(scope, scope.tables, mapped)

    def add_while(self, scope):
        i, table = self.name("i"), self.name("table")
        inner = scope.inner(tables=[table], indices=[i])
        with self.function(scope, inner, i, table) as body:
            self.add_update(inner)
            self.emit(inner, f"return {i} + 1, {inner.tables[-1]}")
        end, start = self.pick(ROWS, ROWS, self.recent(scope.indices)), self.recent(scope.tables)
        loop = f"while_loop(lambda s: s[0] < {end}, lambda s: {body}(*s), (0, {start}))[1]"
        self.assign(scope, scope.tables, loop)

    def add_cond(self, scope):
        holds = self.pick(f"{self.recent(scope.indices)} < 2", f"{self.row(scope)}[0] < 125")
        branches = f"{self.row_function(scope)}, {self.row_function(scope)}"
        self.assign(scope, scope.rows, f"cond({holds}, {branches}, {self.row(scope)})")

    def add_checkpoint(self, scope):
        function = self.row_function(scope, is_pure=True)
        self.assign(scope, scope.rows, f"recomputed({function}, {self.row(scope)})")

    def statements(self, scope, count):
        kinds = [self.add_row, self.add_pair, self.add_table, self.add_write]
        kinds += [self.add_update] * 2
        if scope.depth < 2:
            kinds += [self.add_scan, self.add_map, self.add_while, self.add_cond]
            kinds += [self.add_vmap, self.add_vmap, self.add_checkpoint]
        for _ in range(count):
            self.pick(*kinds)(scope)


class Program:
    """The program of a seed. It takes two tables, a row, an index and perhaps a Ref."""

    def __init__(self, seed):
        writer = _Writer(seed)
        refs = writer.pick([], [], [], ["ref"])
        scope = _Scope(["x"], ["b", "a"], ["i"], [*refs])
        writer.statements(scope, writer.pick(1, 2, 2, 3))
        results = scope.tables[2:][-2:] + scope.rows[1:][-2:]
        writer.emit(scope, f"return [{', '.join(results)}]")
        self.seed, self.n, self.takes_ref = seed, writer.n, bool(refs)
        # JAX itself fails on some programs that have both a donated argument and a Ref.
        self.donated = () if refs else writer.pick((), (0,), (0, 1, 2))
        self.text = "\n".join([f"def program({', '.join(['a, b, x, i', *refs])}):", *writer.lines])

    def __str__(self):
        return f"# seed {self.seed}: rows of {self.n}, donate_argnums={self.donated}\n{self.text}"

    def function(self, names):
        namespace = dict(names)
        exec(self.text, namespace)
        return namespace["program"]

    def arguments(self, call, array, new_ref):
        rng = np.random.default_rng([self.seed, call])
        a, b, c = map(array, rng.integers(MODULUS, size=(3, ROWS, self.n)))
        x, i = array(rng.integers(MODULUS, size=self.n)), np.int32(rng.integers(ROWS))
        return [a, b, x, i, new_ref(c)] if self.takes_ref else [a, b, x, i]

    def observe(self, function, arguments):
        """The results, and what is left in the arguments, by name."""
        seen = {f"result {k}": y for k, y in enumerate(function(*arguments))}
        seen |= {f"argument {k}": arguments[k] for k in range(3) if k not in self.donated}
        if self.takes_ref:
            seen["the Ref"] = arguments[4][...]
        return seen

    def fault(self, calls=3):
        """What differs from NumPy's answer, or None. Later calls replay any CUDA graph."""
        jitted = jax.jit(self.function(IN_JAX), donate_argnums=self.donated)
        held = []  # So that each call's buffers lie at new addresses.
        for call in range(calls):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Some donated buffers were not usable")
                held.append(self.observe(jitted, self.arguments(call, _on_device, jax.new_ref)))
            wanted = self.observe(self.function(IN_NUMPY), self.arguments(call, np.array, _Ref))
            for name, found in jax.device_get(held[-1]).items():
                if wrong := np.argwhere(found != wanted[name]).tolist():
                    at = tuple(wrong[0])
                    return (
                        f"In call {call}, {name} has {len(wrong)} wrong elements. "
                        f"That at {wrong[0]} is {found[at]}, and should be {wanted[name][at]}."
                    )
        return None


def _on_device(values):
    return jax.device_put(values.astype(np.float32))
