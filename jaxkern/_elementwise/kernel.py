"""Writes the kernel that maps a device function over broadcast arrays."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkern._compile import dtypes
from jaxkern._compile.base import DType
from jaxkern._compile.unit import SourceFunction, SourceUnit
from jaxkern._elementwise.instance import Instance, head_of, is_float, widened
from jaxkern._kernel import Kernel
from jaxkern._module import module_of
from jaxkern._target.device import device
from jaxkern._types import Kind

BLOCK = 256
VECTOR_BYTES = 16
SMALL = 2**16  # Below this many elements, more threads are worth more than wider loads.

_DUAL = "::__jk_dual::Dual<::__jk_dual::_Real>"
_LIMITS = (
    "template <class _S> struct numeric_limits<::__jk_dual::Dual<_S>> : numeric_limits<_S> {};"
)
_TRAITS = {  # Each is for a source that has all these words.
    ("numeric_limits",): f"#include <jaxkern/std_limits.h>\nnamespace std {{ {_LIMITS} }}",
    ("numeric_limits", "cuda"): f"#include <cuda/std/limits>\nnamespace cuda::std {{ {_LIMITS} }}",
    ("is_floating_point",): f"""#include <cuda/std/type_traits>
        namespace cuda::std {{
        template <> struct is_floating_point<{_DUAL}> : true_type {{}};
        template <> inline constexpr bool is_floating_point_v<{_DUAL}> = true;
        }}""",
}


class Mapping(NamedTuple):
    """A kernel of the inputs, the outputs and the size, and the threads that it needs."""

    kernel: Kernel
    threads: int


def mapping(instance: Instance, arrays: Sequence[Any], wrt: tuple[int, ...]) -> Mapping:
    """The kernel that gives the value, then its derivative in each of the arguments `wrt`."""
    function, shape = instance.function, np.broadcast_shapes(*(x.shape for x in arrays))
    size, out, outputs = math.prod(shape), _output_type(instance), range(1 + len(wrt))
    widest = max(d.itemsize for d in [instance.dtype, *(x.dtype for x in arrays if x.size > 1)])
    width = 1 if size < SMALL else VECTOR_BYTES // widest
    index = "unsigned" if size <= 2**31 else "unsigned long long"
    name = "jaxkern_" + re.sub(r"\W+", "_", function.name) + "_derivatives" * bool(wrt)
    parameters, loads = [], []
    for i, x in enumerate(arrays):
        layout = ", ".join([str(width), *_axes(x.shape, shape)])
        parameters.append(f"const {dtypes.spell(x.dtype.name)}* __restrict__ _x{i}")
        loads.append(f"  auto _a{i} = __jk_map::_load<{layout}>(_x{i}, _first, _end);")
    parameters += [*(f"{out}* _y{k}" for k in outputs), f"{index} _end"]
    lines = [
        '#include "jaxkern/map.h"',
        f"__global__ void __launch_bounds__({BLOCK}) {name}({', '.join(parameters)}) {{",
        f"  auto _first = (static_cast<{index}>(blockIdx.x) * {BLOCK} + threadIdx.x) * {width};",
        "  if (_first >= _end) return;",
        *loads,
        f"  __jk_map::_Run<{out}, {width}> _r[{len(outputs)}];",
        "#pragma unroll",
        f"  for (int _j = 0; _j < {width}; ++_j) {{",
        *_evaluation(instance, [x.dtype for x in arrays], wrt, out),
        "  }",
        *(f"  __jk_map::_store(_y{k}, _first, _end, _r[{k}]);" for k in outputs),
        "}",
    ]
    text, threads = "\n".join(lines), -(-size // width)
    if not wrt:
        return Mapping(_kernel(function.unit, "", text, name), threads)
    real = "double" if DType("float64") in function.arguments else "float"
    return Mapping(_dual_kernel(function, real, len(wrt), text, name), threads)


def probe(function: SourceFunction, positions: Sequence[int], real: str) -> Kernel:
    """A kernel that compiles if those template arguments can be dual numbers over `real`."""
    chosen = _dual(function, positions)
    text = f"__global__ void jaxkern_probe(void** _f) {{ *_f = (void*)&{chosen}; }}"
    return _dual_kernel(function, real, 1, text, "jaxkern_probe")


def float_positions(function: SourceFunction) -> list[int]:
    """Which template arguments are float types."""
    pairs = enumerate(function.arguments)
    return [index for index, a in pairs if isinstance(a, DType) and is_float(a.name)]


def takes_dual(function: SourceFunction, parameter: int) -> bool:
    """Whether the parameter's type is one of the template's float types."""
    head = head_of(function)
    names = {(head.template or ())[index].name for index in float_positions(function)}
    return not names.isdisjoint(head.slots[parameter].type)


@functools.lru_cache(256)
def _kernel(unit: SourceUnit, before: str, after: str, name: str) -> Kernel:
    return module_of(unit.surround(before, after))[name]


def _dual_kernel(function: SourceFunction, real: str, count: int, text: str, name: str) -> Kernel:
    """The library's traits that the source mentions are told that a dual number is a float."""
    before = (
        f"namespace __jk_dual {{ using _Real = {real}; constexpr int _count = {count}; }}\n"
        '#include "jaxkern/dual.h"\n#include "jaxkern/dual_math.h"\n'
    )
    words = {w.removesuffix("_v") for w in function.unit.source.scan(device().arch).stream.texts}
    traits = [lines for needed, lines in _TRAITS.items() if words.issuperset(needed)]
    return _kernel(function.unit, before, "\n".join([*traits, text]), name)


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


def _evaluation(
    instance: Instance, inputs: Sequence[Any], wrt: tuple[int, ...], out: str
) -> Iterator[str]:
    function, arguments = instance.function, []
    for i, (dtype, ctype) in enumerate(zip(inputs, instance.parameters, strict=False)):
        value = f"_a{i}._lanes[_j]" if widened(dtype) == dtype else f"float(_a{i}._lanes[_j])"
        value = f"static_cast<{ctype.name.removeprefix('const ')}>({value})"
        if i in wrt:
            value = f"::__jk_dual::_seed({value}, {wrt.index(i)})"
        arguments.append(value)
    if wrt:
        chosen = _dual(function, float_positions(function))
        yield f"    {_DUAL} _v = {chosen}({', '.join(arguments)});"
        results = ["_v._value", *(f"_v._slope[{k}]" for k in range(len(wrt)))]
    else:
        yield f"    auto _v = {function.expression}({', '.join(arguments)});"
        results = ["_v"]
    for k, result in enumerate(results):
        yield f"    _r[{k}]._lanes[_j] = static_cast<{out}>({result});"


def _output_type(instance: Instance) -> str:
    result = instance.result
    if result.kind is Kind.SCALAR and result.dtype == instance.dtype.name:
        return result.name.removeprefix("const ")
    return dtypes.spell(instance.dtype.name)


def _dual(function: SourceFunction, positions: Sequence[int]) -> str:
    """The function with dual numbers for the template arguments at `positions`."""
    template = function.unit.function(function.name)
    assert template is not None
    arguments = [_DUAL if i in positions else a for i, a in enumerate(function.arguments)]
    return template.instantiate(arguments).expression
