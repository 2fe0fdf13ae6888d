"""Writes the kernel that maps a device function over broadcast arrays.

The same text gives the value and the slopes. It marks the arguments with `jk.seed` and asks for
`jk.slope`s of the result, which forward mode settles. A slope that is not wanted has a null
pointer, so every choice of first derivatives shares the value's source and one more compilation.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern._compile import dtypes
from jaxkern._compile.unit import SourceUnit
from jaxkern._elementwise.instance import Instance, widened
from jaxkern._kernel import Kernel
from jaxkern._module import module_of
from jaxkern._types import Kind

BLOCK = 256
VECTOR_BYTES = 16
SMALL = 2**16  # Below this many elements, more threads are worth more than wider loads.


class Direction(NamedTuple):
    """A real number to differentiate in: an argument, or one of the two parts of a complex one."""

    argument: int
    part: int


Partial = tuple[Direction, ...]
"""The derivative in each of these in turn, which are sorted. With none it is the value."""

VALUE: Partial = ()


class Mapping(NamedTuple):
    """A kernel of the inputs, a pointer for each of `partials` and the size."""

    kernel: Kernel
    threads: int
    partials: tuple[Partial, ...]
    seeds: tuple[int, ...]  # those to settle, in order


def directions(argument: int, dtype: Any) -> list[Direction]:
    count = jnp.issubdtype(dtype, jnp.inexact) + jnp.issubdtype(dtype, jnp.complexfloating)
    return [Direction(argument, part) for part in range(count)]


def mapping(
    instance: Instance, arrays: Sequence[Any], wanted: tuple[Partial, ...], examples: int = 1
) -> Mapping:
    """The kernel that can give the `wanted` derivatives, of which the first is the value.

    It will be launched under vmap if there are several `examples`.
    """
    writer = _Writer(instance, arrays, wanted, examples)
    name = "jaxkern_" + re.sub(r"\W+", "_", instance.function.name)
    kernel = surrounded(instance.function.unit, "", "\n".join(writer.lines(name)), name)
    seeds = sorted({seed for partial in wanted for seed in writer.seeds(partial)})
    seeds += [~seed for seed in seeds] if writer.hurries else []
    return Mapping(kernel, -(-writer.size // writer.width), writer.partials, tuple(seeds))


@functools.lru_cache(256)
def surrounded(unit: SourceUnit, before: str, after: str, name: str) -> Kernel:
    return module_of(unit.surround(before, after))[name]


class _Writer:
    def __init__(
        self, instance: Instance, arrays: Sequence[Any], wanted: tuple[Partial, ...], examples: int
    ) -> None:
        self.instance, self.arrays, self.out = instance, arrays, _output_type(instance)
        self.shape = np.broadcast_shapes(*(x.shape for x in arrays))
        self.size = math.prod(self.shape)
        widest = max(d.itemsize for d in [instance.dtype, *(x.dtype for x in arrays if x.size > 1)])
        is_large = self.size * examples >= SMALL
        self.width = VECTOR_BYTES // widest if is_large else 1
        if examples > 1:  # Or each example would be padded, to align its first load.
            self.width = math.gcd(self.width, self.size)
        self.directions = [d for i, x in enumerate(arrays) for d in directions(i, x.dtype)]
        is_first_order = max(map(len, wanted)) <= 1
        if is_first_order and jnp.issubdtype(instance.dtype, jnp.inexact):
            wanted = (VALUE, *((direction,) for direction in self.directions))
        self.partials = wanted
        # Products that skip zeros cost a third more, and differ only where plain ones give NaN. So
        # over large arrays a thread takes plain ones, and starts again if it gets a NaN.
        self.hurries = is_first_order and is_large

    def seeds(self, partial: Partial) -> list[int]:
        """Each order has its own numbers, so that a later one differentiates the earlier ones."""
        count = len(self.directions)
        return [order * count + self.directions.index(d) for order, d in enumerate(partial)]

    def lines(self, name: str) -> Iterator[str]:
        index, width = "unsigned" if self.size <= 2**31 else "unsigned long long", self.width
        outputs = range(len(self.partials))
        parameters = [
            f"const {dtypes.spell(x.dtype.name)}* __restrict__ _x{i}"
            for i, x in enumerate(self.arrays)
        ]
        parameters += [*(f"{self.out}* _y{k}" for k in outputs), f"{index} _end"]
        yield '#include "jaxkern/map.h"'
        yield f"__global__ void __launch_bounds__({BLOCK}) {name}({', '.join(parameters)}) {{"
        yield f"auto _first = (static_cast<{index}>(blockIdx.x) * {BLOCK} + threadIdx.x) * {width};"
        yield "if (_first >= _end) return;"
        yield "[[maybe_unused]] bool _has_nan = false;"
        yield from self._run(width, "_first", self.hurries, outputs)
        if self.hurries:
            yield "if (__jk_map::_derives && _has_nan) {"
            yield "#pragma unroll 1"
            yield f"for (auto _i = _first; _i < _first + {width} && _i < _end; ++_i) {{"
            yield from self._run(1, "_i", False, outputs[1:])
            yield "}}"
        yield "}"

    def _run(self, width: int, first: str, is_plain: bool, outputs: range) -> Iterator[str]:
        """Loads `width` elements from `first` on, and stores those `outputs` of each."""
        for i, x in enumerate(self.arrays):
            layout = ", ".join([str(width), *_axes(x.shape, self.shape)])
            yield f"auto _a{i} = __jk_map::_load<{layout}>(_x{i}, {first}, _end);"
        yield from (f"__jk_map::_Run<{self.out}, {width}> _r{k};" for k in outputs)
        arguments = ", ".join(self._argument(i, is_plain) for i in range(len(self.arrays)))
        yield "#pragma unroll"
        yield f"for (int _j = 0; _j < {width}; ++_j) {{"
        yield f"  [[maybe_unused]] auto _v = {self.instance.function.expression}({arguments});"
        for k in outputs:
            result = f"static_cast<{self.out}>({self._result(self.partials[k], is_plain)})"
            yield f"  if ({_is_wanted(k)}) _r{k}._lanes[_j] = {result};"
        yield "}"
        for k in outputs:
            yield f"if ({_is_wanted(k)}) __jk_map::_store(_y{k}, {first}, _end, _r{k});"

    def _argument(self, i: int, is_plain: bool) -> str:
        dtype = self.arrays[i].dtype
        value = _widened(f"_a{i}._lanes[_j]", dtype)
        seeds = {
            seed: (direction.part, k)
            for k, partial in enumerate(self.partials)
            for seed, direction in zip(self.seeds(partial), partial, strict=True)
            if direction.argument == i
        }
        for seed, (part, k) in seeds.items():
            known = f"{_real(dtype)}, {~seed if is_plain else seed}, {part}"
            value = f"__jk_map::_seed<{known}>({value}, _y{k})"
        return f"static_cast<{self.instance.parameters[i].name.removeprefix('const ')}>({value})"

    def _result(self, partial: Partial, is_plain: bool) -> str:
        dtype = self.instance.result.dtype
        value = _widened("_v", dtype) if partial else "_v"
        for seed in self.seeds(partial):
            known = f"{_real(dtype)}, {~seed if is_plain else seed}"
            value = f"__jk_map::_slope<{known}>({value}, _has_nan)"
        return value


def _is_wanted(output: int) -> str:
    return f"__jk_map::_derives && _y{output}" if output else "true"


def _widened(value: str, dtype: Any) -> str:
    return value if widened(dtype) == dtype else f"float({value})"


def _real(dtype: Any) -> str:
    """The C++ type in which a float, or a part of a complex number, is differentiated."""
    return "double" if jnp.finfo(dtype).bits == 64 else "float"


def _axes(shape: Sequence[int], full: Sequence[int]) -> Iterator[str]:
    """The groups of adjacent axes along which an input is not broadcast, innermost first."""
    pairs = [(n, m) for n, m in zip(shape, full, strict=True) if m != 1]
    period = stride = 1
    for shared, group in itertools.groupby(reversed(pairs), lambda pair: pair[0] != 1):
        size = math.prod(m for _, m in group)
        if shared:
            bound = 0 if period * size == math.prod(full) else size
            yield f"__jk_map::_Axes<{period}, {bound}, {stride}>"
            stride *= size
        period *= size


def _output_type(instance: Instance) -> str:
    result = instance.result
    if result.kind is Kind.SCALAR and result.dtype == instance.dtype.name:
        return result.name.removeprefix("const ")
    return dtypes.spell(instance.dtype.name)
