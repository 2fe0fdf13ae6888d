"""Arrays of float64 that remember how they were computed, so that JAX can compute them again.

A twin first runs in NumPy, which decides every branch and index, and is quick enough to try many
inputs. What is left is a straight line of JAX operations, which holds near those inputs.
"""

import itertools

import jax
import numpy as np
from jax import lax
from scipy import special

# JAX compiles each operation once for each shape, so all programs use the same few shapes.
LANES = 192

_clock = itertools.count()


def _operator(in_numpy, in_jax):
    def forward(a, b):
        return apply(in_numpy, in_jax, real(a), real(b))

    return forward, lambda a, b: forward(b, a)


class Real:
    """A value for each thread, or the contents of an array."""

    __array_ufunc__ = None

    def __init__(self, value, varies=False, in_jax=None, operands=()):
        self.value, self.varies, self.in_jax, self.operands = value, varies, in_jax, operands
        self.time = next(_clock)

    __add__, __radd__ = _operator(np.add, lax.add)
    __sub__, __rsub__ = _operator(np.subtract, lax.sub)
    __mul__, __rmul__ = _operator(np.multiply, lax.mul)
    __truediv__, __rtruediv__ = _operator(np.divide, lax.div)

    def __neg__(self):
        return apply(np.negative, lax.neg, self)


def real(x):
    return x if isinstance(x, Real) else Real(np.full(LANES, x, np.float64))


def apply(in_numpy, in_jax, *operands):
    value = in_numpy(*(x.value if isinstance(x, Real) else x for x in operands))
    if any(isinstance(x, Real) and x.varies for x in operands):
        return Real(value, True, in_jax, operands)
    return Real(value)


def as_jax_function(inputs, outputs):
    """The function from a dict like `inputs` to a dict like `outputs`, both of Reals."""
    steps, pending = set(), list(outputs.values())
    while pending:
        x = pending.pop()
        if isinstance(x, Real) and x.in_jax and x not in steps:
            steps.add(x)
            pending += x.operands

    def function(arrays):
        known = {inputs[name]: array for name, array in arrays.items()}

        def read(x):
            return known.get(x, x.value) if isinstance(x, Real) else x

        for step in sorted(steps, key=lambda x: x.time):
            known[step] = step.in_jax(*map(read, step.operands))
        return {name: read(y) for name, y in outputs.items()}

    return function


def where(holds, a, b):
    if holds.all() or not holds.any():
        return a if holds.all() else b
    return apply(np.where, lax.select, holds, a, b)


_take = jax.jit(lambda array, at: array[at])
_add_at = jax.jit(lambda array, at, values: array.at[at].add(values))


def take(array, at):
    if np.array_equal(at, np.arange(array.value.size)):
        return array
    return apply(np.take, _take, array, at)


def add_at(array, at, values):
    def in_numpy(array, at, values):
        return array + np.bincount(at, values, array.size)

    return apply(in_numpy, _add_at, array, at, values)


def _smooth(in_numpy, in_jax):
    return lambda *operands: apply(in_numpy, in_jax, *map(real, operands))


_SAME_IN_NUMPY = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh exp expm1 log log1p sqrt"
SMOOTH = {
    name: _smooth(getattr(np, name), getattr(lax, name))
    for name in [*_SAME_IN_NUMPY.split(), "cbrt", "pow"]
} | {
    "erf": _smooth(special.erf, lax.erf),
    "erfc": _smooth(special.erfc, lax.erfc),
    "lgamma": _smooth(special.gammaln, lax.lgamma),
}
