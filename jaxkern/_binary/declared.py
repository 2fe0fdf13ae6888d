"""The `declarations` of code that is already compiled, and their agreement with it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxkern._compile.base import Compiled, Function
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._source.heads import same_function
from jaxkern._source.mangling import canonical, demangle
from jaxkern._source.tokens import split_list
from jaxkern._types import CType, DeviceVariable, Kind, Parameter

if TYPE_CHECKING:
    from jaxkern._compile.unit import SourceUnit
    from jaxkern._source.declarations import Declaration
    from jaxkern._source.scan import Scan

_FIX = "Declare it as its source does."
_AS_ORDINARY = "#define __tile_global__ __global__\n#line 1\n"


def unit(text: object) -> SourceUnit:
    """The text as a source. The compiler describes only what is defined, so kernels get bodies."""
    from jaxkern._compile.unit import from_text

    if not isinstance(text, str):
        raise ArgumentError(
            "declarations is C++ text such as 'extern \"C\" __global__ void f(float* x);', but got "
            f"{type(text).__name__}. For a header, pass its text."
        )
    # A body could not be added in an anonymous namespace, which symbols are matched without.
    text = re.sub(r"\b(inline +)?namespace(?=\s*\{)", 'extern "C++"', text)
    source = from_text(text)
    scan = source.source.scan("sm_90a")
    tiled = [found for found in scan.outline.declarations if "__tile_global__" in found.words]
    if tiled and not text.startswith(_AS_ORDINARY):  # Types need no Tile compiler.
        return unit(_AS_ORDINARY + _without_bodies(scan, tiled))
    prototypes = [found for group in scan.functions.values() for found in _undefined(scan, group)]
    return source.surround(after="\n".join(_definition(scan.stream.texts, p) for p in prototypes))


def _undefined(scan: Scan, declarations: Sequence[Declaration]) -> list[Declaration]:
    """A prototype for each overload of a kernel, unless the text defines any."""
    found: list[Declaration] = []
    for each in declarations:
        if each.is_kernel and not each.specialized:
            if each.body is not None:
                return []
            if not any(same_function(scan.stream.texts, each, other) for other in found):
                found.append(each)
    return found


def _without_bodies(scan: Scan, functions: Sequence[Declaration]) -> str:
    """The text with prototypes in place of the definitions that are written out in it."""
    text = scan.tree.main.text
    for function in reversed([function for function in functions if function.body is not None]):
        assert function.body is not None
        file, start = scan.stream.locate(scan.stream.starts[function.body.start - 1])
        _, end = scan.stream.locate(scan.stream.ends[function.stop - 1] - 1)
        if file is scan.tree.main and text[start] + text[end] == "{}":
            text = text[:start] + ";" + "\n" * text.count("\n", start, end) + text[end + 1 :]
    return text


def _definition(tokens: Sequence[str], prototype: Declaration) -> str:
    """The prototype with an empty body, and without the defaults, which may not be repeated."""
    parts, position = [], prototype.first
    for span in filter(None, (prototype.template, prototype.parameters)):
        items = split_list(tokens[span.start : span.stop])
        bare = (item[: item.index("=")] if "=" in item else item for item in items)
        parts += [*tokens[position : span.start], ", ".join(map(" ".join, bare))]
        position = span.stop
    text = " ".join([*parts, *tokens[position : prototype.stop]]).removesuffix(";") + "{}"
    for namespace in reversed(prototype.scope):
        text = f"namespace {namespace} {{ {text} }}"
    return text


def matching_symbol(described: Compiled, symbols: Sequence[str], choices: str) -> str:
    """The one of `symbols` with the declared types, as far as both sides' names hold types."""
    wanted = demangle(described.symbol)
    for symbol in sorted(symbols, key=lambda symbol: symbol != described.symbol):
        name = demangle(symbol)
        texts = [(*each.arguments, "", *(each.parameters or ())) for each in (name, wanted)]
        is_plain = name.parameters is None or (wanted.parameters is None and len(symbols) == 1)
        if is_plain or [*map(canonical, texts[0])] == [*map(canonical, texts[1])]:
            return symbol
    raise CompileError(
        f"No kernel that is present agrees with the declaration\n    {described!r}{choices}\n"
        f"  {_FIX}{' A template must be instantiated there.' * bool(wanted.arguments)}"
    )


def checked_signature(described: Compiled, shown: Sequence[Parameter]) -> tuple[Parameter, ...]:
    """The declared parameters, if they agree with what the image shows of its own."""
    signature = described.signature
    title = f"The declaration {described!r} disagrees with the image:\n "
    if len(signature) != len(shown):
        sizes = ", ".join(str(parameter.ctype.size) for parameter in shown)
        raise CompileError(
            f"{title} it has {len(signature)} parameters, but the kernel has {len(shown)}"
            f"{f', of {sizes} bytes' * bool(shown)}.\n  {_FIX}"
        )
    for position, (parameter, other) in enumerate(zip(signature, shown, strict=True), start=1):
        if problem := _difference(parameter.ctype, other.ctype):
            raise CompileError(
                f"{title} parameter {position}, `{parameter!r}`, {problem}.\n  {_FIX}"
            )
    return signature


def _difference(ctype: CType, shown: CType) -> str | None:
    if ctype.size != shown.size:
        return f"has {ctype.size} bytes, but the kernel's has {shown.size}"
    if ctype.element and shown.element and shown.element.dtype not in (None, ctype.element.dtype):
        return f"has another type than the kernel's {shown.name}"
    if shown.dtype and ctype.kind in (Kind.SCALAR, Kind.ENUM, Kind.POINTER):
        declared, actual = (
            "a float" if "float" in (each.dtype or "") else "an integer or a pointer"
            for each in (ctype, shown)
        )
        if declared != actual:
            return f"is {declared}, but the kernel's is {actual}"
    return None


def checked_variable(declaration: Function, arch: str, variable: DeviceVariable) -> DeviceVariable:
    """The variable with its declared type, if it has one."""
    try:
        (described,) = declaration.compile(arch, (variable.name,)).variables
    except ArgumentError:
        return variable
    if described.ctype.size != variable.ctype.size:
        raise CompileError(
            f"The declaration of `{variable.name}` disagrees with the image: "
            f"{described.ctype.name} has {described.ctype.size} bytes, but the variable has "
            f"{variable.ctype.size}.\n  {_FIX}"
        )
    return dataclasses.replace(variable, ctype=described.ctype)
