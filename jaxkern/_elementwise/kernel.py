"""Writes the kernel that maps a device function over broadcast arrays."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxkern._compile import dtypes
from jaxkern._compile.base import DType
from jaxkern._compile.unit import SourceFunction, SourceUnit
from jaxkern._elementwise.instance import Instance, head_of, is_float, widened
from jaxkern._kernel import Kernel
from jaxkern._launch.device import device
from jaxkern._module import module_of
from jaxkern._types import Kind

BLOCK = 256
VECTOR_BYTES = 16
SMALL = 2**16  # Below this many elements, more threads are worth more than wider loads.

_DUAL = "::__jk_dual::Dual<::__jk_dual::_Real>"
_LIMITS = (
    "template <class _S> struct numeric_limits<::__jk_dual::Dual<_S>> : numeric_limits<_S> {};"
)
_TRAITS = {
    "numeric_limits": f"""#include <cuda/std/limits>
        namespace cuda::std {{ {_LIMITS} }}
        namespace std {{ template <class> struct numeric_limits; {_LIMITS} }}""",
    "is_floating_point": f"""#include <cuda/std/type_traits>
        namespace cuda::std {{
        template <> struct is_floating_point<{_DUAL}> : true_type {{}};
        template <> inline constexpr bool is_floating_point_v<{_DUAL}> = true;
        }}""",
}


class Mapping(NamedTuple):
    """A kernel of the inputs, the outputs and the size, and the threads that it needs."""

    kernel: Kernel
    threads: int


def mapping(
    instance: Instance, arrays: Sequence[Any], shape: tuple[int, ...], wrt: tuple[int, ...]
) -> Mapping:
    """The kernel that gives the value, then its derivative in each of the arguments `wrt`."""
    size = math.prod(shape)
    streamed = [instance.dtype, *(x.dtype for x in arrays if x.size > 1)]
    width = 1 if size < SMALL else max(1, VECTOR_BYTES // max(d.itemsize for d in streamed))
    index = "unsigned" if size <= 2**31 else "unsigned long long"
    inputs = [
        f"const {dtypes.spell(x.dtype.name)}* __restrict__ _x{i}" for i, x in enumerate(arrays)
    ]
    outputs = range(1 + len(wrt))
    out = _output_type(instance)
    parameters = [*inputs, *(f"{out}* _y{k}" for k in outputs), f"{index} _end"]
    name = "jaxkern_" + re.sub(r"\W+", "_", instance.function.name) + "_derivatives" * bool(wrt)
    lines = [
        '#include "jaxkern/map.h"',
        *_dual_traits(instance.function) * bool(wrt),
        f"__global__ void __launch_bounds__({BLOCK}) {name}({', '.join(parameters)}) {{",
        f"  auto _first = (static_cast<{index}>(blockIdx.x) * {BLOCK} + threadIdx.x) * {width};",
        "  if (_first >= _end) return;",
        *(
            f"  auto _a{i} = __jk_map::_load<{', '.join([str(width), *_axes(x.shape, shape)])}>"
            f"(_x{i}, _first, _end);"
            for i, x in enumerate(arrays)
        ),
        f"  __jk_map::_Run<{out}, {width}> _r[{len(outputs)}];",
        "#pragma unroll",
        f"  for (int _j = 0; _j < {width}; ++_j) {{",
        *_evaluation(instance, [x.dtype for x in arrays], wrt, out),
        "  }",
        *(f"  __jk_map::_store(_y{k}, _first, _end, _r[{k}]);" for k in outputs),
        "}",
    ]
    before = _dual_prelude(_real(instance.function), len(wrt)) if wrt else ""
    return Mapping(
        _kernel(instance.function.unit, before, "\n".join(lines), name), -(-size // width)
    )


def integer_probe(function: SourceFunction, integers: Sequence[int], real: str) -> Kernel:
    """A kernel that compiles if the function takes dual numbers over `real` for its integer types."""
    lines = [
        *_dual_traits(function),
        f"__global__ void jaxkern_probe(void** _out) {{ *_out = (void*)&{_dual(function, integers)}; }}",
    ]
    return _kernel(function.unit, _dual_prelude(real, 1), "\n".join(lines), "jaxkern_probe")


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
        yield f"    {_DUAL} _v = {_dual(function, float_positions(function))}({', '.join(arguments)});"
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


def _real(function: SourceFunction) -> str:
    return "double" if DType("float64") in function.arguments else "float"


def _dual_prelude(real: str, count: int) -> str:
    return (
        f"namespace __jk_dual {{ using _Real = {real}; constexpr int _count = {count}; }}\n"
        '#include "jaxkern/dual.h"\n#include "jaxkern/dual_math.h"\n'
    )


def _dual_traits(function: SourceFunction) -> list[str]:
    """Makes those of the library's traits that the source mentions take dual numbers for floats."""
    words = set(function.unit.source.scan(device().arch).stream.texts)
    return [lines for name, lines in _TRAITS.items() if not words.isdisjoint((name, name + "_v"))]
