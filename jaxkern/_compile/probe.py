"""Questions about types and constants, asked as name expressions and answered by mangled names."""

from __future__ import annotations

import dataclasses
import re
import struct
from collections.abc import Iterator

from jaxkern._compile.dtypes import classify
from jaxkern._types import CType, Kind

INCLUDE = '#include "jaxkern/probe.h"\n'


def pick(function: str) -> str:
    """The one overload of a function that returns nothing."""
    return f"static_cast<decltype(__jk::__pick({function}))>(&{function})"


def function_types(function: str) -> str:
    """Asks for the result type of a function, then the types of its parameters."""
    return _describe(f"__jk::__function<decltype({function})>")


def variable_type(variable: str) -> str:
    """Asks for the type of a variable."""
    return _describe(f"__jk::__types<decltype({variable})>")


def trivial_parameters(kernel: str) -> str:
    """Asks which parameters of a kernel have no constructor and no default initialiser."""
    return f"&__jk::__answer<decltype(__jk::__trivial({kernel}))>"


def _describe(what: str) -> str:
    return f"&__jk::__answer<__jk::__describe<{what}>>"


def constant(name: str) -> str:
    """Asks for the value of a `constexpr` variable."""
    return f"&__jk::__answer<__jk::__list<__jk::__tag({name}), __jk::__bits({name})>>"


def _words(answer: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"L[ym](\d+)E", answer)]


def read_flags(answer: str) -> list[bool]:
    """The answer to `trivial_parameters`."""
    return list(map(bool, _words(answer)))


def read_constant(answer: str) -> bool | int | float:
    """The answer to `constant`."""
    tag, bits = _words(answer)
    return struct.unpack(("<?7x", "<Q", "<q", "<d")[tag], struct.pack("<Q", bits))[0]


def read_types(answer: str) -> list[CType]:
    """The answer to `function_types` or `variable_type`. Structs come without their fields."""
    data = b"".join(word.to_bytes(8, "little") for word in _words(answer))
    lines = iter(data.rstrip(b"\0").decode(errors="replace").splitlines())
    return [_read_type(line, lines) for line in lines]


def _read_type(line: str, lines: Iterator[str]) -> CType:
    tag = line[0]
    if tag in "cpra":
        inner = _read_type(next(lines), lines)
        if tag == "r":
            return reference_to(inner)
        if tag == "a":
            return array_of(inner, int(line[1:]))
        return const(inner) if tag == "c" else pointer_to(inner)
    size, align, pretty = line[1:].split(" ", 2)
    name = re.sub(r" (?=[*>])", "", pretty[2:-1]).replace("__nv_bool", "bool")
    name = re.sub(r"\bsigned (?!char)", "", name)
    if tag == "e":
        dtype = _read_type(next(lines), lines).dtype
        return CType(name, Kind.ENUM, int(size), int(align), dtype=dtype)
    return classify(name, int(size), int(align), Kind.STRUCT if tag == "s" else Kind.FOREIGN)


def const(ctype: CType) -> CType:
    """The type with `const`."""
    if ctype.const:
        return ctype
    if ctype.kind is Kind.ARRAY and ctype.element:
        return array_of(const(ctype.element), ctype.count)
    name = f"{ctype.name} const" if ctype.kind is Kind.POINTER else f"const {ctype.name}"
    return dataclasses.replace(ctype, name=name, const=True)


def pointer_to(ctype: CType) -> CType:
    """The pointer to a type. That to a function is foreign."""
    if ctype.kind is Kind.FOREIGN and not ctype.size and "(" in ctype.name:
        return CType(ctype.name.replace("(", "(*)(", 1), Kind.FOREIGN, 8, 8)
    name = ctype.name.replace("[", " (*)[", 1) if ctype.kind is Kind.ARRAY else ctype.name + "*"
    return CType(name, Kind.POINTER, 8, 8, element=ctype)


def reference_to(ctype: CType) -> CType:
    """The reference to a type. That to a function is foreign."""
    if pointer_to(ctype).kind is Kind.FOREIGN:
        return CType(ctype.name.replace("(", "(&)(", 1), Kind.FOREIGN, 8, 8)
    return CType(ctype.name + "&", Kind.REFERENCE, 8, 8, element=ctype)


def array_of(ctype: CType, count: int) -> CType:
    """The array of a type. It is const if its elements are."""
    name = ctype.name + f"[{count}]"
    if ctype.kind is Kind.ARRAY:
        name = ctype.name.replace("[", f"[{count}][", 1)
    return CType(name, Kind.ARRAY, ctype.size * count, ctype.align, ctype.const, None, ctype, count)


def strip(ptx: str) -> str:
    """`ptx` without the variables that carried the answers."""
    return re.sub(r"^.*\.u8 _ZN4__jk8__answer\w+;\n", "", ptx, flags=re.MULTILINE)
