"""The C++ that calls a callback for one element, and the kernels that run it unfused."""

from __future__ import annotations

import functools
import math
import pathlib
from collections.abc import Iterator

import numpy as np

from jaxkern._compile.unit import SourceFunction
from jaxkern.fft._spec import Spec
from jaxkern.fft._transform import Callback

INLINE = "static __device__ __forceinline__"
_TYPES = {"float32": "float", "float64": "double", "complex64": "float2", "complex128": "double2"}


@functools.cache
def support() -> str:
    return pathlib.Path(__file__).with_name("support.h").read_text(encoding="utf-8")


def spell(dtype: np.dtype) -> str:
    """The type by which cuFFT knows a dtype."""
    return _TYPES[dtype.name]


def _parameter_type(function: SourceFunction, position: int) -> str:
    return f"jk_parameter<{position}, decltype({function.expression})>::jk_type"


def parameter_types(callback: Callback) -> list[str]:
    """The types of the further parameters. That of a plain end points to its array."""
    if callback.function is None or callback.signature is None:
        return [f"{spell(callback.binding.buffers[0].dtype)}*"]
    return [_parameter_type(callback.function, k) for k in callback.signature.further]


def _declared(types: list[str]) -> list[str]:
    return [f"{text} jk_a{k}" for k, text in enumerate(types)]


def _passed(callback: Callback) -> list[str]:
    return [f"jk_a{k}" for k in range(len(callback.binding.parameters))]


def _call(callback: Callback) -> str:
    """The call for the element `jk_i`, whose value a store finds in `jk_v`."""
    function, signature = callback.function, callback.signature
    if function is None or signature is None:
        return "jk_a0[jk_i] = jk_v" if callback.binding.results else "jk_a0[jk_i]"
    values = ["nullptr"] * len(signature.parameters)
    values[signature.index] = "jk_i"
    if signature.is_store:
        value_type = _parameter_type(function, signature.index + 1)
        values[signature.index + 1] = f"jk_same_bits<{value_type}>(jk_v)"
    for position, name in zip(signature.further, _passed(callback), strict=True):
        values[position] = name
    return f"{function.expression}({', '.join(values)})"


def index_type(*counts: int) -> str:
    """The cheapest type that counts that far. Dividing 64-bit integers is slow."""
    return "unsigned" if max(counts) < 2**32 else "jk_u64"


def load_element(spec: Spec, load: Callback) -> str:
    """Defines `jk_load(i, ...)`, the element `i` of `spec.input`."""
    value, index = spell(spec.input.dtype), index_type(spec.input.size, math.prod(spec.shape))
    parameters = ", ".join([f"{index} jk_i", *_declared(parameter_types(load))])
    if spec.dtype.kind == "c":
        loaded = f"jk_same_bits<{value}>({_call(load)})"
    else:
        loaded = f"static_cast<{spell(spec.real_dtype)}>({_call(load)})"
        loaded = loaded if spec.from_real else f"make_{value}({loaded}, 0)"
    source = "".join(f", {name}" for name in _passed(load))
    return f"""
{INLINE} {value} jk_source({parameters}) {{
  {" ".join(_resize(spec, index))}
  return {loaded};
}}
{INLINE} {value} jk_load({parameters}) {{
  {value} jk_v = jk_source(jk_i{source});
  {" ".join(_make_hermitian(spec, index, source))}
  return jk_v;
}}"""


def _resize(spec: Spec, index: str) -> Iterator[str]:
    """Turns `jk_i` into an index of the source, or returns the zero of the padding."""
    if spec.input.shape == spec.shape:
        return
    yield f"{index} jk_at = 0;"
    stride = 1
    for axis in range(-1, -len(spec.lengths) - 1, -1):
        wanted, present = spec.input.shape[axis], spec.shape[axis]
        if wanted > present:
            yield f"if (jk_i % {wanted}u >= {present}u) return {{}};"
        yield f"jk_at += jk_i % {wanted}u * {stride}u; jk_i /= {wanted}u;"
        stride *= present
    yield f"jk_i = jk_at + jk_i * {stride}u;"


def _make_hermitian(spec: Spec, index: str, source: str) -> Iterator[str]:
    """Keeps only the symmetric part of the first and the middle frequency of the last axis.

    NumPy's result does not depend on the rest, and cuFFT's is undefined unless it is zero.
    """
    if not spec.to_real:
        return
    *outer, last = spec.lengths
    half = stride = last // 2 + 1
    yield f"const {index} jk_k = jk_i % {half}u;"
    yield f"if (jk_k == 0 || jk_k == {0 if last % 2 else half - 1}u) {{"
    if not outer:
        yield "jk_v.y = 0; }"
        return
    yield f"{index} jk_mirror = jk_k, jk_rest = jk_i / {half}u;"
    for length in reversed(outer):
        yield f"jk_mirror += ({length}u - jk_rest % {length}u) % {length}u * {stride}u;"
        yield f"jk_rest /= {length}u;"
        stride *= length
    yield f"const auto jk_w = jk_source(jk_mirror + jk_rest * {stride}u{source});"
    yield "jk_v.x = jk_v.x / 2 + jk_w.x / 2; jk_v.y = jk_v.y / 2 - jk_w.y / 2; }"


def store_element(spec: Spec, store: Callback) -> str:
    """Defines `jk_store(i, value, ...)`, for the element `i` of `spec.output`."""
    own = [f"{index_type(spec.output.size)} jk_i", f"{spell(spec.output.dtype)} jk_v"]
    parameters = ", ".join(own + _declared(parameter_types(store)))
    return f"\n{INLINE} void jk_store({parameters}) {{ {_call(store)}; }}"


def unfused_kernel(spec: Spec, callback: Callback) -> SourceFunction:
    """A kernel of the further parameters, then the array on cuFFT's side and its size."""
    assert callback.function is not None and callback.signature is not None
    passed = "".join(f", {name}" for name in _passed(callback))
    if callback.signature.is_store:
        element, array = store_element(spec, callback), f"const {spell(spec.output.dtype)}*"
        statement = f"jk_store(jk_i, jk_array[jk_i]{passed})"
    else:
        element, array = load_element(spec, callback), f"{spell(spec.input.dtype)}*"
        statement = f"jk_array[jk_i] = jk_load(jk_i{passed})"
    parameters = [*_declared(parameter_types(callback)), f"{array} jk_array", "jk_u64 jk_size"]
    body = f"""
  const jk_u64 jk_i = blockIdx.x * jk_u64(blockDim.x) + threadIdx.x;
  if (jk_i < jk_size) {statement};
"""
    return _kernel(callback.function, element, parameters, body)


def argument_types(function: SourceFunction, count: int) -> SourceFunction:
    """An empty kernel with the `count` parameters of a device function."""
    types = [_parameter_type(function, position) for position in range(count)]
    return _kernel(function, "", _declared(types), "")


def _kernel(
    function: SourceFunction, ahead: str, parameters: list[str], body: str
) -> SourceFunction:
    text = f"{support()}{ahead}\n__global__ void jk_callback({', '.join(parameters)}) {{{body}}}"
    kernel = function.unit.surround(after=text).function("jk_callback")
    assert kernel is not None
    return kernel
