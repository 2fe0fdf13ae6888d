"""How a kernel of the corpus is stated, run and checked. Some need x64."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import jaxkern as jk

CORPUS = {}


class Out(NamedTuple):
    """An output, by the value that it must end with, and the one it starts with if that matters."""

    expected: np.ndarray
    start: np.ndarray | None = None


def zeroed(expected):
    return Out(expected, np.zeros_like(expected))


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def integers(rng, *shape, low=-1000, high=1000, dtype=np.int32):
    return rng.integers(low, high, shape).astype(dtype)


class Case(NamedTuple):
    module: jk.Module
    name: str
    launch: dict
    example: Callable  # From a random generator to the arguments, with `Out` for outputs.
    tolerance: float  # Against NumPy.
    approximate: bool  # It uses approximate instructions, so backends may differ.

    @property
    def block(self):
        return self.launch.get("block", 256)

    def grid(self):
        sizes = self.launch.get("grid") or -(-np.array(self.launch["threads"]) // self.block)
        return [*np.atleast_1d(sizes).tolist(), 1, 1][:3]

    def arguments(self, seed):
        return self.example(np.random.default_rng(seed))

    def operands(self, seed):
        """The arrays that the kernel starts from."""
        values = [a.start if isinstance(a, Out) else a for a in self.arguments(seed)]
        return [value for value in values if isinstance(value, np.ndarray)]

    def expected(self, seed):
        return [a.expected for a in self.arguments(seed) if isinstance(a, Out)]

    def buffers(self):
        """An array like each buffer, by the index of its parameter."""
        values = [a.expected if isinstance(a, Out) else a for a in self.arguments(0)]
        return {i: value for i, value in enumerate(values) if isinstance(value, np.ndarray)}

    def bind(self, operands, adapt=lambda index, array: array, shape=None):
        """The arguments of a launch. `adapt` and `shape` may change each parameter's buffer."""
        remaining = iter(operands)

        def bound(index, argument):
            if isinstance(argument, np.ndarray):
                return adapt(index, next(remaining))
            if not isinstance(argument, Out):
                return argument
            if argument.start is not None:
                return jk.inout(adapt(index, next(remaining)))
            return jk.out(
                shape(index) if shape else argument.expected.shape, argument.expected.dtype
            )

        return [bound(*each) for each in enumerate(self.arguments(0))]

    def run(self, *operands):
        return jax.tree.leaves(self.module[self.name](**self.launch)(*self.bind(operands)))

    def check(self, results, seed):
        self.compare(results, self.expected(seed), self.tolerance)

    def compare(self, results, expected, tolerance=0):
        for index, (result, value) in enumerate(zip(results, expected, strict=True)):
            result, value = np.asarray(result), np.asarray(value)
            message = f"output {index} of {self.name}"
            assert result.dtype == value.dtype, message
            if tolerance:
                wide = [x.astype(np.complex128) for x in (result, value)]
                np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=message)
            else:
                bits = [
                    np.ascontiguousarray(x).view(f"u{min(x.itemsize, 8)}") for x in (result, value)
                ]
                np.testing.assert_array_equal(*bits, err_msg=message, strict=True)


def kernel(source, *, tolerance=0, approximate=False, **launch):
    """Adds the kernel that is named as the decorated function is."""
    # Else ptxas may fuse a multiply and an add, where the interpreter does as the PTX says.
    options = () if approximate else ("--fmad=false",)

    def add(example):
        name = example.__name__
        module = jk.Module(source, options=options)
        CORPUS[name] = Case(module, name, launch, example, tolerance, approximate)

    return add
