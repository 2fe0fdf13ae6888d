"""The default arguments that a call leaves out. The compiler works out their bytes."""

from __future__ import annotations

import dataclasses
import functools
import re
import struct
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from jaxkern._compile import signature, templates
from jaxkern._compile.base import Compiled, DType, Function
from jaxkern._compile.program import SourceProgram
from jaxkern._errors import ArgumentError
from jaxkern._source import heads
from jaxkern._source.declarations import Declaration
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import join
from jaxkern._types import Kind

if TYPE_CHECKING:
    from jaxkern._compile.unit import SourceFunction


def declared(scan: Scan, function: Declaration) -> dict[int, heads.Head]:
    """For each parameter with a default, the head that gives it, which may be a prototype's."""
    found: dict[int, heads.Head] = {}
    for other in scan.functions.get(function.qualified_name, ()):
        if other is function or heads.same_function(scan.stream.texts, other, function):
            head = scan.head(other)
            found |= {i: head for i, slot in enumerate(head.slots) if slot.default is not None}
    return found


def completed(function: SourceFunction, count: int, names: Container[str]) -> Function:
    """The function for a call with `count` arguments by position, and these by name."""
    slots = function.head.slots if function.head else ()
    omitted = tuple(i for i in range(count, len(slots)) if slots[i].name not in names)
    return _WithDefaults(function, omitted) if omitted else function


@dataclasses.dataclass(frozen=True, repr=False)
class _WithDefaults(Function):
    """Only the `omitted` are evaluated: each takes a compilation, and not every one can be."""

    function: SourceFunction
    omitted: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.function.name)

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        return dataclasses.replace(self, function=self.function.instantiate(arguments))

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        build = functools.partial(self._build, arch, variables)
        return self.function.remembered((self.omitted, arch, variables), build)

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        return self.function.compile_to_derive(arch, variables, more)

    def _build(self, arch: str, variables: tuple[str, ...]) -> Compiled:
        compiled = self.function.compile(arch, variables)
        parameters, given = list(compiled.signature), self.function.defaults(arch)
        for index in filter(given.__contains__, self.omitted):  # Binding misses the others.
            value = _evaluate(self.function, given[index], compiled, index)
            parameters[index] = dataclasses.replace(parameters[index], default=value)
        return dataclasses.replace(compiled, signature=tuple(parameters))


def _evaluate(
    function: SourceFunction, head: heads.Head, compiled: Compiled, index: int
) -> str | float:
    slot, problem = head.slots[index], "cannot be evaluated when compiling"
    # A shift was split as if it closed two lists, and it may still do that when joined.
    text = re.sub(r"> (?=>)", ">", " ".join(slot.default or ()))
    fold = functools.partial(_fold, function, head, compiled.arch)
    if len(head.slots) != len(compiled.signature):
        problem = "cannot be told from the other parameters"
    elif (ctype := compiled.signature[index].ctype).kind is not Kind.REFERENCE:
        is_narrow = ctype.kind is Kind.SCALAR and ctype.size < 4 and "float" in (ctype.dtype or "")
        if is_narrow and (number := _before_rounding(text, " ".join(slot.type))):
            if data := fold(number, "double", 8):
                return struct.unpack("<d", bytes.fromhex(data))[0]
        elif data := fold(text, signature.parameter_type(function.expression, index), ctype.size):
            return data
    raise ArgumentError(
        f"{compiled!r}\n  The default of `{slot.name or f'parameter {index + 1}'}`, "
        f"{join(slot.default or ())}, {problem}.\n  Pass a value for it."
    )


def _before_rounding(text: str, own: str) -> str | None:
    """The literal in `0.5f` or `T(1)`, for a half, whose rounding is assembly and never folds."""
    literal, own = r"((?:[-+] )?\.?\d[\w.+-]*)", re.escape(own)
    if match := re.fullmatch(rf"__float2(?:half|bfloat16)(?:_rn)? \( {literal} \)", text):
        return f"float({match[1]})"
    cast = rf"(?:{own}|\( {own} \)|static_cast < {own} >) "
    match = re.fullmatch(rf"(?:{cast})?(?:[({{] )?{literal}(?: [)}}])?", text)
    return match[1] if match else None


def _fold(
    function: SourceFunction, head: heads.Head, arch: str, text: str, target: str, size: int
) -> str:
    """The bytes in hex of a `target` that is initialised by `text` in the kernel's scope, or ""."""
    holder = f"struct __jk_default {{ template <class _Jk> struct __of {{ _Jk __v = {text}; }}; }};"
    owner = templates.neighbour(function.name, head, "__jk_default", function.spelled)
    epilogue, name = templates.beside(function.name, head, holder), f"{owner}::__of<{target}>"
    program = SourceProgram(function.unit.source, arch, f"{function.expression} {text}", epilogue)

    def make() -> bytes:
        return (signature.initial(program, name, size) or "").encode()

    return program.cached(function.name, "default", make, name).decode()
