"""Decides whether a template that is given only integers needs a float type, as `jnp.sin` does."""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp

from jaxkern._compile.base import DType
from jaxkern._compile.unit import SourceFunction
from jaxkern._elementwise import kernel
from jaxkern._elementwise.instance import is_float
from jaxkern._errors import CompileError

_STRICT = "::__jk_strict::Strict<::__jk_strict::_Real>"
_FUNCTIONS = {  # by their results. Each also stands for its twin with the suffix f.
    _STRICT: """sqrt rsqrt cbrt rcbrt exp exp2 exp10 expm1 log log2 log10 log1p pow sin cos tan
        sinpi cospi sincos sincospi asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc
        erfinv erfcinv erfcx normcdf normcdfinv lgamma tgamma j0 j1 jn y0 y1 yn cyl_bessel_i0
        cyl_bessel_i1 fabs hypot rhypot norm3d rnorm3d norm4d rnorm4d fmod remainder copysign
        nextafter fdim fmin fmax fma ldexp scalbn frexp modf fdivide __exp __exp10 __log __log2
        __log10 __sin __cos __sincos __tan __tanh __pow __saturate __fdivide __frcp_rn __fsqrt_rn
        __frsqrt_rn __fadd_rn __fsub_rn __fmul_rn __fdiv_rn __fmaf_rn __jk_pow""",
    "float": "floor ceil trunc round rint nearbyint logb",
    "int": """isnan isinf isfinite signbit ilogb lrint llrint lround llround __float2int_rn
        __float2int_rz __float2int_rd __float2int_ru""",
}
_FOR_INTEGERS_TOO = ("abs", "min", "max", "lerp")
_LIMITS = (
    "template <class _S> struct numeric_limits<::__jk_strict::Strict<_S>> : numeric_limits<_S> {};"
)
_TRAITS = {  # Each is for a source that has all these words.
    ("numeric_limits",): f"#include <jaxkern/std_limits.h>\nnamespace std {{ {_LIMITS} }}",
    ("numeric_limits", "cuda"): f"#include <cuda/std/limits>\nnamespace cuda::std {{ {_LIMITS} }}",
    ("is_floating_point",): f"""#include <cuda/std/type_traits>
        namespace cuda::std {{
        template <> struct is_floating_point<{_STRICT}> : true_type {{}};
        template <> inline constexpr bool is_floating_point_v<{_STRICT}> = true;
        }}""",
}


def floats_if_needed(
    function: SourceFunction, stored: list[DType | str], arch: str
) -> list[DType | str]:
    """The template arguments, with floats for the integers if it works only for those."""
    integers = [
        index
        for index, argument in enumerate(stored)
        if index >= len(function.arguments)
        and isinstance(argument, DType)
        and not jnp.issubdtype(argument.name, jnp.inexact)
    ]
    if not integers or any(isinstance(a, DType) and is_float(a.name) for a in stored):
        return stored

    def replaced(argument: DType | str) -> list[DType | str]:
        return [argument if index in integers else own for index, own in enumerate(stored)]

    strict = function.instantiate(replaced(_STRICT)[len(function.arguments) :])
    if _compiles(strict, "int", arch) or not _compiles(strict, "float", arch):
        return stored
    return replaced(DType(jnp.result_type(float).name))


def _compiles(function: SourceFunction, real: str, arch: str) -> bool:
    """With strict numbers over `real`. The traits that the source mentions take them for floats."""
    words = {word.removesuffix("_v") for word in function.unit.source.scan(arch).stream.texts}
    before = [f"namespace __jk_strict {{ using _Real = {real}; }}", '#include "jaxkern/strict.h"']
    after = [lines for needed, lines in _TRAITS.items() if words.issuperset(needed)]
    after.append(
        f"__global__ void jaxkern_probe(void** _f) {{ *_f = (void*)&{function.expression}; }}"
    )
    texts = "\n".join([*before, *_declarations()]), "\n".join(after)
    try:
        return bool(kernel.surrounded(function.unit, *texts, "jaxkern_probe").signature)
    except CompileError:
        return False


def _declarations() -> Iterator[str]:
    for result, names in _FUNCTIONS.items():
        for name in names.split():
            yield f"__JK_FUNCTION({name}, true, {result}) __JK_FUNCTION({name}f, true, {result})"
    for name in _FOR_INTEGERS_TOO:
        yield f"__JK_FUNCTION({name}, false, _Promoted<_Ts...>)"
