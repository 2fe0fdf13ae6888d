"""The names of the C and C++ libraries that NVRTC lacks, each supplied on its own."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from jaxkern._source.tokens import words

_C_HEADERS = words("""
    assert fenv float inttypes limits math stdarg stdbool stddef stdint stdio stdlib string
""")
HEADERS = {spelling for name in _C_HEADERS for spelling in (f"{name}.h", f"c{name}")} | words("""
    algorithm array bit complex complex.h concepts functional initializer_list iterator limits new
    numbers numeric optional ratio span tuple type_traits utility version
""")

# The 64-bit types are `long long`, as in CUDA's own library.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_TYPES = {
    "uint": "unsigned",
    "ushort": "unsigned short",
    "ulong": "unsigned long",
    "ssize_t": "long",
}
_TYPES |= {"nullptr_t": "decltype(nullptr)"}
# The host's compiler defines these. Undefined, the byte order would equal both others in an #if.
PLATFORM_MACROS = {
    "__BYTE_ORDER__": 1234,
    "__ORDER_LITTLE_ENDIAN__": 1234,
    "__ORDER_BIG_ENDIAN__": 4321,
    "__LP64__": 1,
    "__SIZEOF_INT__": 4,
    "__SIZEOF_LONG__": 8,
    "__SIZEOF_POINTER__": 8,
    "__SIZEOF_SIZE_T__": 8,
}
_MACROS: dict[str, object] = {
    **PLATFORM_MACROS,
    "INFINITY": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VALF": "__builtin_bit_cast(float, 0x7f800000)",
    "HUGE_VAL": "__builtin_bit_cast(double, 0x7ff0000000000000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "MAXFLOAT": "0x1.fffffep127f",
    "M_E": math.e,
    "M_LOG2E": math.log2(math.e),
    "M_LOG10E": math.log10(math.e),
    "M_LN2": math.log(2),
    "M_LN10": math.log(10),
    "M_PI": math.pi,
    "M_PI_2": math.pi / 2,
    "M_PI_4": math.pi / 4,
    "M_1_PI": 1 / math.pi,
    "M_2_PI": 2 / math.pi,
    "M_2_SQRTPI": 2 / math.sqrt(math.pi),
    "M_SQRT2": math.sqrt(2),
    "M_SQRT1_2": math.sqrt(0.5),
    "CHAR_BIT": 8,
    "CHAR_MIN": "('\\xff' < 0 ? -128 : 0)",
    "CHAR_MAX": "('\\xff' < 0 ? 127 : 255)",
    "SIZE_MAX": f"{2**64 - 1}UL",
    "RAND_MAX": 2**31 - 1,
    "EXIT_SUCCESS": 0,
    "EXIT_FAILURE": 1,
    "FLT_RADIX": 2,
    "__NVCC__": 1,
    "__asm__": "asm",
    "__asm": "asm",
    "__volatile__": "volatile",
    "CUDA_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)",
    "CUDART_VERSION": "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)",
}
_FUNCTION_MACROS = {"offsetof": "(type, member) ((size_t)__INTADDR__(&((type*)0)->member))"}


def _add_integer(bits: int, suffix: str, kinds: tuple[str, ...], limits: tuple[str, ...]) -> None:
    for kind in kinds:
        _TYPES[f"int{kind}_t"] = f"signed {_INTEGERS[bits]}"
        _TYPES[f"uint{kind}_t"] = f"unsigned {_INTEGERS[bits]}"
    for name in limits:
        unsigned = "U" * (bits >= 32) + suffix
        _MACROS[f"{name}_MAX"] = f"{2 ** (bits - 1) - 1}{suffix}"
        _MACROS[f"{name}_MIN"] = f"(-{2 ** (bits - 1) - 1}{suffix} - 1)"
        _MACROS[f"U{name.replace('SCHAR', 'CHAR')}_MAX"] = f"{2**bits - 1}{unsigned}"
        _FUNCTION_MACROS[f"{name}_C"] = f"(x) x{'##' * bool(suffix)}{suffix}"
        _FUNCTION_MACROS[f"U{name}_C"] = f"(x) x{'##' * bool(unsigned)}{unsigned}"


def _add_float(name: str, suffix: str, digits: int, exponent: int) -> None:
    largest = (2 - 2.0 ** (1 - digits)) * 2.0 ** (exponent - 1)
    values = {"MAX": largest, "MIN": 2.0 ** (2 - exponent), "EPSILON": 2.0 ** (1 - digits)}
    values["TRUE_MIN"] = values["MIN"] * values["EPSILON"]
    _MACROS.update({f"{name}_{key}": value.hex() + suffix for key, value in values.items()})
    _MACROS.update({f"{name}_MANT_DIG": digits, f"{name}_DIG": int((digits - 1) * math.log10(2))})
    _MACROS.update({f"{name}_MAX_EXP": exponent, f"{name}_MIN_EXP": f"({3 - exponent})"})


_add_integer(8, "", ("8", "_least8", "_fast8"), ("INT8", "SCHAR"))
_add_integer(16, "", ("16", "_least16", "_fast16"), ("INT16", "SHRT"))
_add_integer(32, "", ("32", "_least32", "_fast32"), ("INT32", "INT"))
_add_integer(64, "LL", ("64", "_least64", "_fast64", "ptr", "max"), ("INT64", "LLONG", "INTMAX"))
_add_integer(64, "L", (), ("LONG", "INTPTR", "PTRDIFF"))
_add_float("FLT", "f", 24, 128)
_add_float("DBL", "", 53, 1024)
_MACROS |= {f"PRI{c}{n}": f'"{"ll" * (n == 64)}{c}"' for c in "diuxX" for n in _INTEGERS}

_MATH = words("""
    acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 fabs
    fdim floor fma fmax fmin fmod frexp hypot ilogb ldexp lgamma llrint llround log log10 log1p log2
    logb lrint lround modf nan nearbyint nextafter pow remainder remquo rint round scalbn sin sinh
    sqrt tan tanh tgamma trunc
""")
_BUILT_IN = {*_MATH, *(name + "f" for name in _MATH)} | words("""
    abs labs llabs isnan isinf isfinite signbit size_t ptrdiff_t memcpy memset printf malloc free
""")
_TRAITS = words("is_same is_floating_point is_integral is_arithmetic is_signed is_unsigned")
_TRANSFORMS = words("enable_if conditional remove_const remove_volatile remove_cv")
_OWN = {
    "std_limits.h": words("numeric_limits"),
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
    r"|invoke_result|type_identity|conjunction|disjunction|negation|alignment_of|extent)(_[tv])?",
    "utility": r"(make_)?(pair|(index|integer)_sequence)|index_sequence_for|exchange|as_const",
    "array": r"array|get|begin|end|size",
    "tuple": r"(make_|forward_as_)?tuple(_\w+)?|tie|apply|ignore",
    "functional": r"plus|minus|multiplies|divides|negate|(less|greater)(_equal)?|(not_)?equal_to"
    r"|(logical|bit)_(and|or|xor|not)|invoke",
    "complex": r"complex|real|imag|conj|norm|arg|polar",
    "bit": r"bit_(cast|ceil|floor|width)|count[lr]_(zero|one)|popcount|rot[lr]|has_single_bit",
    "optional": r"(make_)?optional|nullopt",
    "concepts": r"(signed_|unsigned_)?integral|floating_point|same_as|convertible_to",
    "span": r"span",
    "numeric": r"gcd|lcm|midpoint",
    "numbers": r"numbers",
    "cstddef": r"byte|max_align_t",
    "cmath": r"lerp|isnormal|fpclassify",
}
_OF_COMPLEX = words("real imag conj norm arg")


def unqualified(used: Collection[str]) -> frozenset[str]:
    """Those of `used` that likely mean the library's, after `using namespace std`."""
    likely = words("numeric_limits complex array pair make_pair tuple make_tuple swap clamp")
    return (likely | _OWN["std_type_traits.h"]).intersection(used)


def plain_names(used: Collection[str]) -> set[str]:
    """Those of `used` that are macros or types of the C library."""
    return {*_TYPES, *_MACROS, *_FUNCTION_MACROS}.intersection(used)


def supply(used: set[str], declared: set[str]) -> tuple[list[str], str]:
    """The headers and the lines that define those of `used` that belong to the libraries."""
    wanted = {name[5:] for name in used - declared if name.startswith("std::")}
    if "c10::complex" in used and "complex" not in wanted:
        wanted -= _OF_COMPLEX
    plain = plain_names(used) - declared
    theirs = {name[5:] for name in declared if name.startswith("std::")}
    own = {header: names for header, names in _OWN.items() if not names & theirs}
    headers = [f"jaxkern/{header}" for header, names in own.items() if names & wanted]
    lines = [_definition(name) for name in sorted(plain)]
    for name in sorted(wanted.difference(*own.values())):
        if name in _BUILT_IN or name in plain:
            lines.append(f"namespace std {{ using ::{name}; }}")
        elif name in _TYPES:
            lines.append(f"namespace std {{ {_definition(name)} }}")
        elif header := next((h for h, p in _FROM_CUDA.items() if re.fullmatch(p, name)), None):
            headers.append(f"cuda/std/{header}")
            alias = "namespace numbers =" if name == "numbers" else "using"
            lines.append(f"namespace std {{ {alias} ::cuda::std::{name}; }}")
    headers += ["jaxkern/std_complex.h"] * ("complex" in wanted)
    return headers, "".join(line + "\n" for line in lines)


def _definition(name: str) -> str:
    if name in _TYPES:
        return f"typedef {_TYPES[name]} {name};"
    body = _FUNCTION_MACROS.get(name) or f" {_MACROS[name]}"
    return f"#ifndef {name}\n#define {name}{body}\n#endif"
