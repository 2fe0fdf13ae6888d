"""The names of the C and C++ libraries that NVRTC lacks, each supplied on its own."""

from __future__ import annotations

import re
from collections.abc import Collection

from jaxkern._source import constants
from jaxkern._source.tokens import words

_C_HEADERS = words("""
    assert fenv float inttypes limits math stdalign stdarg stdbool stddef stdint stdio stdlib string
    tgmath
""")
HEADERS = {spelling for name in _C_HEADERS for spelling in (f"{name}.h", f"c{name}")} | words("""
    algorithm array bit complex complex.h concepts functional initializer_list iterator limits new
    numbers numeric optional ratio span tuple type_traits utility version
""")

_MATH = words("""
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
    fdim floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2
    logb lrint lround modf nan nearbyint nextafter pow remainder remquo rint round scalbn sin sinh
    sqrt tan tanh tgamma trunc
""")
_BUILT_IN = {*_MATH, *(name + "f" for name in _MATH)} | words("""
    abs labs llabs isnan isinf isfinite signbit size_t ptrdiff_t memcpy memset printf malloc free
""")
_EXTRAS = words("""
    min max rsqrt rcbrt exp10 sincos sinpi cospi sincospi erfinv erfcinv erfcx normcdf normcdfinv
    norm rnorm norm3d rnorm3d rhypot j0 j1 jn y0 y1 yn fdivide
""")
# The arguments that <cmath> turns into doubles if they are integers or of mixed types.
_PROMOTED = {
    **dict.fromkeys(_MATH - words("frexp ldexp modf nan pow remquo scalbn"), "UNARY"),
    **dict.fromkeys(words("isnan isinf isfinite signbit"), "UNARY"),
    **dict.fromkeys(
        words("atan2 copysign fdim fmax fmin fmod hypot nextafter remainder"), "BINARY"
    ),
    **{"fma": "TERNARY", "ldexp": "SCALING", "scalbn": "SCALING"},
}
UNARY_MATH = frozenset(name for name in _MATH if _PROMOTED.get(name) == "UNARY")
POW_OVERLOAD = "#include <jaxkern/std_math.h>\n__JK_BINARY(pow)\n"
"""For a source in which `pow` cannot be replaced, as `std_pow.h` does it."""
_TRAITS = words("is_same is_floating_point is_integral is_arithmetic is_signed is_unsigned")
_TRANSFORMS = words("enable_if conditional remove_const remove_volatile remove_cv")
_OWN = {
    "std_limits.h": words("""
        numeric_limits float_round_style round_to_nearest round_toward_zero float_denorm_style
        denorm_absent denorm_present round_indeterminate round_toward_infinity
        round_toward_neg_infinity
    """),
    "std_algorithm.h": words("""
        min max clamp swap fill fill_n copy copy_n reverse min_element max_element lower_bound
        upper_bound accumulate iota
    """),
    "std_type_traits.h": words(
        "integral_constant bool_constant true_type false_type void_t declval"
    )
    | {name + suffix for name in _TRAITS for suffix in ("", "_v")}
    | {name + suffix for name in _TRANSFORMS for suffix in ("", "_t")},
}
_FROM_CUDA = {
    "type_traits": r"(true|false)_type|(enable_if|conditional)(_t)?|"
    r"(is|add|remove|common|aligned|underlying)_\w+|(make_(un)?signed|decay"
    r"|invoke_result|type_identity|conjunction|disjunction|negation|alignment_of|extent|rank"
    r"|result_of)(_[tv])?",
    "utility": r"(make_)?(pair|(index|integer)_sequence)|index_sequence_for|exchange|as_const",
    "array": r"array|get|begin|end|size",
    "tuple": r"(make_|forward_as_)?tuple(_\w+)?|tie|apply|ignore",
    "functional": r"plus|minus|multiplies|divides|negate|(less|greater)(_equal)?|(not_)?equal_to"
    r"|(logical|bit)_(and|or|xor|not)|invoke",
    "complex": r"real|imag|conj|norm|arg|polar",
    "bit": r"bit_(cast|ceil|floor|width)|count[lr]_(zero|one)|popcount|rot[lr]|has_single_bit",
    "optional": r"(make_)?optional|nullopt(_t)?",
    "concepts": r"(signed_|unsigned_)?integral|floating_point|same_as|convertible_to",
    "span": r"span|dynamic_extent",
    "iterator": r"iterator_traits|distance|advance|next|prev|\w+_iterator_tag",
    "memory": r"addressof",
    "ratio": r"ratio",
    "numeric": r"gcd|lcm|midpoint",
    "numbers": r"numbers",
    "cstddef": r"byte|max_align_t",
    "cmath": r"lerp|isnormal|fpclassify",
}
_OF_COMPLEX = words("real imag conj norm arg")


def is_cudas(name: str) -> bool:
    """Whether a kernel may have a function of that name without any include."""
    is_extra = name in _EXTRAS or name.removesuffix("f") in _EXTRAS
    return is_extra or name in _BUILT_IN or name.startswith(("__", "atomic"))


def unqualified(used: Collection[str]) -> frozenset[str]:
    """Those of `used` that likely mean the library's, after `using namespace std`."""
    likely = words("numeric_limits complex array pair make_pair tuple make_tuple swap clamp")
    return (likely | _OWN["std_type_traits.h"]).intersection(used)


def plain_names(used: Collection[str]) -> set[str]:
    """Those of `used` that are macros or types of the C library."""
    return set(constants.types(True)).union(*constants.macros(True).values()).intersection(used)


def overloads(names: Collection[str]) -> str:
    """The lines that complete the overloads of those `names` that are functions of <cmath>."""
    lines = [f"__JK_{_PROMOTED[name]}({name})\n" for name in sorted(_PROMOTED.keys() & names)]
    return "".join(["#include <jaxkern/std_math.h>\n", *lines]) if lines else ""


def supply(used: set[str], declared: set[str], is_long: bool) -> tuple[list[str], str]:
    """The headers and the lines that define those of `used` that belong to the libraries."""
    wanted = {name[5:] for name in used - declared if name.startswith("std::")}
    if "c10::complex" in used and "complex" not in wanted:
        wanted -= _OF_COMPLEX
    plain = plain_names(used) - declared
    theirs = {name[5:] for name in declared if name.startswith("std::")}
    own = {header: names for header, names in _OWN.items() if not names & theirs}
    headers = [f"jaxkern/{header}" for header, names in own.items() if names & wanted]
    lines = [_definition(name, is_long) for name in sorted(plain)]
    if "complex" in wanted:
        headers.append("jaxkern/std_complex.h")
        wanted -= {"complex", "polar", *_OF_COMPLEX}
    for name in sorted(wanted.difference(*own.values())):
        if name in _BUILT_IN or name in plain:
            lines.append(f"namespace std {{ using ::{name}; }}")
        elif name in constants.types(is_long):
            lines.append(f"namespace std {{ {_definition(name, is_long)} }}")
        elif name == "nothrow_t":  # Classes name it in their `operator delete`.
            lines.append("namespace std { struct nothrow_t; }")
        elif header := next((h for h, p in _FROM_CUDA.items() if re.fullmatch(p, name)), None):
            headers.append(f"cuda/std/{header}")
            alias = "namespace numbers =" if name == "numbers" else "using"
            if name not in ("tuple_size", "tuple_element"):  # CUDA's header puts these in std.
                lines.append(f"namespace std {{ {alias} ::cuda::std::{name}; }}")
    return headers, "".join(line + "\n" for line in lines)


def _definition(name: str, is_long: bool) -> str:
    if name in constants.types(is_long):
        return f"typedef {constants.types(is_long)[name]} {name};"
    body = next(group[name] for group in constants.macros(is_long).values() if name in group)
    return f"#ifndef {name}\n#define {name}{body}\n#endif"
