"""The macros and integer types that nvcc has on Linux and NVRTC lacks, by where they come from."""

from __future__ import annotations

import functools
import math
import os
import re

Definitions = dict[str, str]
"""For each macro, what follows its name in a `#define`."""

AS_NVRTC = "JAXKERN_AS_NVRTC"
"""A source with this macro was written for NVRTC, and keeps the meaning that it has there."""

_CPUS = {"x86_64": ("__x86_64__", "__x86_64", "__amd64__"), "aarch64": ("__aarch64__",)}
HOST = {
    **dict.fromkeys(_CPUS.get(os.uname().machine, ()), 1),
    **dict.fromkeys(("__linux__", "__linux", "__gnu_linux__", "__unix__", "__unix", "__ELF__"), 1),
    **{"__GNUC__": 12, "__GNUG__": 12, "__GNUC_MINOR__": 2, "__GNUC_PATCHLEVEL__": 0},
    **{"__GLIBC__": 2, "__GLIBC_MINOR__": 36, "__SIZEOF_INT128__": 16},
}
"""These name the host and its compiler. CUDA's headers would take them for leave to use the host's
headers, so a source sees them under private names."""

BUILT_IN = {
    **dict.fromkeys(("__DRIVER_TYPES_H__", "__CUDA_RUNTIME_H__", "__CUDA_RUNTIME_API_H__"), ""),
    **dict.fromkeys(("__VECTOR_TYPES_H__", "NULL", "assert", "__global__", "__device__"), ""),
    **dict.fromkeys(("__host__", "__forceinline__", "__align__", "__launch_bounds__"), ""),
    **dict.fromkeys(("__has_include", "__has_builtin", "__has_cpp_attribute"), ""),
    **dict.fromkeys(("__STDC__", "__NVCC_DIAG_PRAGMA_SUPPORT__", "__CUDACC_RTC_INT128__"), "1"),
    **{
        "__cpp_if_constexpr": "201606",
        "__cpp_variable_templates": "201304",
        "__cpp_lambdas": "200907",
        "__cpp_rvalue_references": "200610",
        "__cpp_exceptions": "199711",
        "__cpp_fold_expressions": "201603",
        "__cpp_inline_variables": "201606",
        "__cpp_constexpr": "201603",
        "__EXCEPTIONS": "1",
        "__LP64__": "1",
    },
}
"""What NVRTC defines itself, as far as sources often ask. One that is missing costs an attempt."""

# The headers that bring in each of the groups that nvcc does not define unasked.
_BRINGS = {"float": r"float\.h|cfloat", "stdint": r"(stdint|inttypes)\.h|c(stdint|inttypes)"}
_SMALL = {8: "char", 16: "short", 32: "int"}
_VERSION = "(__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)"
_MATH = {
    **{"E": math.e, "LOG2E": math.log2(math.e), "LOG10E": math.log10(math.e), "PI": math.pi},
    **{"LN2": math.log(2), "LN10": math.log(10), "PI_2": math.pi / 2, "PI_4": math.pi / 4},
    **{"1_PI": 1 / math.pi, "2_PI": 2 / math.pi, "2_SQRTPI": 2 / math.sqrt(math.pi)},
    **{"SQRT2": math.sqrt(2), "SQRT1_2": math.sqrt(0.5)},
}
_ORDERS = {"LITTLE_ENDIAN": 1234, "BIG_ENDIAN": 4321, "PDP_ENDIAN": 3412}
_SIZES = {"SHORT": 2, "INT": 4, "LONG": 8, "LONG_LONG": 8, "POINTER": 8, "SIZE_T": 8}
_SIZES |= {"PTRDIFF_T": 8, "FLOAT": 4, "DOUBLE": 8, "WCHAR_T": 4}
_ALWAYS: dict[str, object] = {
    **{f"M_{name}": value for name, value in _MATH.items()},
    **{f"M_{name}{s}": f"{value}{s}" for name, value in _MATH.items() for s in "fl"},
    **{f.format(k): v for k, v in _ORDERS.items() for f in ("{}", "__{}", "__ORDER_{}__")},
    **dict.fromkeys(("BYTE_ORDER", "__BYTE_ORDER", "__BYTE_ORDER__", "__FLOAT_WORD_ORDER__"), 1234),
    **{f"__SIZEOF_{name}__": size for name, size in _SIZES.items()},
    **dict.fromkeys(("INFINITY", "HUGE_VALF"), "__builtin_bit_cast(float, 0x7f800000)"),
    "HUGE_VAL": "__builtin_bit_cast(double, 0x7ff0000000000000)",
    "NAN": "__builtin_bit_cast(float, 0x7fc00000)",
    "MAXFLOAT": "0x1.fffffep127f",
    "CHAR_MIN": "('\\xff' < 0 ? -128 : 0)",
    "CHAR_MAX": "('\\xff' < 0 ? 127 : 255)",
    **{"CHAR_BIT": 8, "__CHAR_BIT__": 8, "__WORDSIZE": 64, "__LP64__": 1, "_LP64": 1},
    **{"RAND_MAX": 2**31 - 1, "EXIT_SUCCESS": 0, "EXIT_FAILURE": 1, "EOF": "(-1)"},
    **{"__INT_MAX__": 2**31 - 1, "__LONG_MAX__": f"{2**63 - 1}L", "SSIZE_MAX": f"{2**63 - 1}L"},
    **{"PATH_MAX": 4096, "CLOCKS_PER_SEC": "1000000L"},
    **{"__NVCC__": 1, "CUDA_VERSION": _VERSION, "CUDART_VERSION": _VERSION},
    **{"__asm__": "asm", "__asm": "asm", "__volatile__": "volatile", "__extension__": ""},
    **{"__const": "const", "__signed__": "signed"},
    "register": "",  # C++17 has removed it, but nvcc only warns.
    "offsetof(type, member)": "((size_t)__INTADDR__(&((type*)0)->member))",
}


def private(name: str) -> str:
    """The name under which a source sees one of `HOST`. It is as long, so columns stay."""
    return "_J" + name[2:]


def with_private_names(text: str) -> str:
    """`text` with those of `HOST` renamed."""
    return re.sub(r"__(?<!\w__)\w+", lambda m: private(m[0]) if m[0] in HOST else m[0], text)


def groups_of(header: str) -> list[str]:
    """The groups of `macros` that a standard header defines."""
    return [group for group, pattern in _BRINGS.items() if re.fullmatch(pattern, header)]


@functools.cache
def types(is_long: bool) -> dict[str, str]:
    """The typedefs. Unless `is_long`, they are as in CUDA's own library under NVRTC."""
    wide = "long" if is_long else "long long"
    signed = {kind: name for bits, name in _SMALL.items() for kind in _kinds(bits)}
    signed |= dict.fromkeys((*_kinds(64), "ptr", "max"), wide)
    if is_long:
        signed |= dict.fromkeys(("_fast16", "_fast32"), wide)
    return {
        **{f"int{kind}_t": f"signed {name}" for kind, name in signed.items()},
        **{f"uint{kind}_t": f"unsigned {name}" for kind, name in signed.items()},
        **{"uint": "unsigned", "ushort": "unsigned short", "ulong": "unsigned long"},
        **{"u_char": "unsigned char", "u_int": "unsigned", "u_int8_t": "unsigned char"},
        **{"u_int16_t": "unsigned short", "u_int32_t": "unsigned", "u_int64_t": f"unsigned {wide}"},
        **{
            "u_short": "unsigned short",
            "u_long": "unsigned long",
            "off_t": "long",
            "_Bool": "bool",
        },
        **{f"__int{kind}_t": f"signed {signed[kind]}" for kind in ("8", "16", "32", "64")},
        **{f"__uint{kind}_t": f"unsigned {signed[kind]}" for kind in ("8", "16", "32", "64")},
        **{"ssize_t": "long", "nullptr_t": "decltype(nullptr)"},
    }


def _kinds(bits: int) -> tuple[str, ...]:
    return (f"{bits}", f"_least{bits}", f"_fast{bits}")


@functools.cache
def macros(is_long: bool) -> dict[str, Definitions]:
    """The macros by their group, which is "" for those that nvcc has without any include."""
    always, floats = dict(_ALWAYS), _float("FLT", "f", 24, 128) | _float("DBL", "", 53, 1024)
    always |= {f"__{name}__": value for name, value in floats.items()}
    floats["FLT_RADIX"] = 2
    for name, bits, suffix in (("SCHAR", 8, ""), ("SHRT", 16, ""), ("INT", 32, "")):
        always |= _limits(name, bits, suffix)
    always |= _limits("LONG", 64, "L") | _limits("LLONG", 64, "LL") | _limits("LONG_LONG", 64, "LL")
    wide = "L" if is_long else "LL"
    sized: dict[str, object] = {"SIZE_MAX": f"{2**64 - 1}UL"}
    sized |= _limits("INTPTR", 64, "L") | _limits("PTRDIFF", 64, "L") | _limits("INTMAX", 64, wide)
    for bits in (8, 16, 32, 64):
        suffix = wide if bits == 64 else ""
        unsigned = f"U{suffix}" if bits >= 32 else ""
        sized |= _limits(f"INT{bits}", bits, suffix)
        sized[f"INT{bits}_C(x)"] = f"x##{suffix}" if suffix else "x"
        sized[f"UINT{bits}_C(x)"] = f"x##{unsigned}" if unsigned else "x"
        sized |= {f"PRI{letter}{bits}": f'"{suffix.lower()}{letter}"' for letter in "diuxX"}
    groups = {"": always, "float": floats, "stdint": sized}
    return {group: dict(map(_split, table.items())) for group, table in groups.items()}


def _split(item: tuple[str, object]) -> tuple[str, str]:
    name, bracket, parameters = item[0].partition("(")
    return name, f"{bracket}{parameters} {item[1]}"


def _limits(name: str, bits: int, suffix: str) -> dict[str, object]:
    largest = f"{2 ** (bits - 1) - 1}{suffix}"
    unsigned = f"{2**bits - 1}U{suffix}" if bits >= 32 else 2**bits - 1
    return {
        f"{name}_MAX": largest,
        f"{name}_MIN": f"(-{largest} - 1)",
        f"U{name.replace('SCHAR', 'CHAR')}_MAX": unsigned,
    }


def _float(name: str, suffix: str, digits: int, exponent: int) -> dict[str, object]:
    largest = (2 - 2.0 ** (1 - digits)) * 2.0 ** (exponent - 1)
    values = {"MAX": largest, "MIN": 2.0 ** (2 - exponent), "EPSILON": 2.0 ** (1 - digits)}
    values["TRUE_MIN"] = values["MIN"] * values["EPSILON"]
    counts = {"MANT_DIG": digits, "DIG": int((digits - 1) * math.log10(2)), "MAX_EXP": exponent}
    counts |= {"MIN_EXP": 3 - exponent, "MAX_10_EXP": int(math.log10(largest))}
    counts |= {"MIN_10_EXP": int(math.log10(values["MIN"]))}
    return {
        **{f"{name}_{key}": value.hex() + suffix for key, value in values.items()},
        **{f"{name}_{key}": f"({count})" for key, count in counts.items()},
    }


def with_linux_types(header: str) -> str:
    """The text of one of CUDA's headers, whose integer types for NVRTC become those of Linux."""
    linux, theirs = types(True), types(False)

    def retype(match: re.Match[str]) -> str:
        name = match["alias"] or match["name"]
        return f"typedef {linux[name]} {name};" if linux.get(name) != theirs.get(name) else match[0]

    return re.sub(
        r"(?m)^(?:using +(?P<alias>\w+) *=[\w ]+|typedef [\w ]+ (?P<name>\w+));", retype, header
    )
